"""Non-autoregressive translation of parallel text."""
