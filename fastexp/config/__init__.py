"""The schema with its start-up checks, and the one place that builds objects from config."""
