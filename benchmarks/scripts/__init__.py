"""Ordinary training scripts that know nothing of fastexp. Each takes a seed, and the names of some changes."""
