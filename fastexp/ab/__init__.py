"""`python -m fastexp.ab`: a verdict on two training scripts, with no change to either. See docs/two-scripts.md."""
