"""`explore=True`: other inputs from one example, the smallest that fails, and a test that shows it."""
