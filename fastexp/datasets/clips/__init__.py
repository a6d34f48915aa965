"""Labelled audio clips, for metric learning."""
