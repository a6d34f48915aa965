"""Finding the days of a click log, and reading their columns. Both implementations use these modules."""
