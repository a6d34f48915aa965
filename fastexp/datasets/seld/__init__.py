"""Sound event localization and detection, on four-channel recordings."""
