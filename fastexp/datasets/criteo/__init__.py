"""Criteo click logs, for DLRM."""
