"""Verdicts and statistics from run folders. It reads files only, and needs no torch."""
