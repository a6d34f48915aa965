"""Starting jobs, the training loop, checkpoints, checks and measuring. It knows no dataset by name."""
