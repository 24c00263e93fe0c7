"""Layer 1: the mathematics, on tensors alone."""
