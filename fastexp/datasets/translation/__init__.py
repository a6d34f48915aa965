"""Non-autoregressive translation of line-aligned text."""
