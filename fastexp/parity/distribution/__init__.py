"""`check_distribution`: drawing from two sides, reducing the draws to statistics, and testing those."""
