"""The part that runs inside the user's processes. It imports only torch and the standard library."""
