"""Running one side of a comparison: its arguments, its state, its weights and its arithmetic."""
