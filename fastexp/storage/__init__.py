"""Zarr stores that are created atomically, verified on opening, and read in bounded memory."""
