"""What losses over padded sentences share."""
