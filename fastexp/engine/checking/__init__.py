"""`impl=checked`: comparing the two sides of each pair on the inputs of a live run."""
