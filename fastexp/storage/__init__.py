"""Zarr stores that appear whole or not at all, are checked on opening, and are read in bounded memory."""
