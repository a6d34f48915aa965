"""Telling what a file is, and getting at its bytes or columns. Both sides of the pair use these."""
