"""Readers of parallel text. Each yields every (source, target) pair of its files, empty ones included."""
