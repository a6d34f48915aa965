"""Click logs, Criteo's or any other, for DLRM."""
