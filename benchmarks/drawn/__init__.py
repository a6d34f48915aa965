"""Pairs that nobody here wrote, drawn by seed from torch's test databases and from transformers."""
