"""Run folders, and the verdicts and rankings that follow from them. It reads files only, and needs no torch."""
