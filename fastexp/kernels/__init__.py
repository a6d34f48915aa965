"""What the fast implementations share: choosing a backend, compiling kernels, and sparse gradients."""
