"""Code shared by the sequence losses: AXE, OaXE, CTC and cross entropy."""
