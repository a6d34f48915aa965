"""The part that runs inside the user's processes. It needs only torch, and imports fastexp's own files relatively."""
