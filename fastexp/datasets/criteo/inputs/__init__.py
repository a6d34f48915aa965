"""Detecting input formats and reading their bytes or columns. Both implementations use these modules."""
