"""Contiguous indices for categorical ids."""
