"""What a run measures and writes as it goes."""
