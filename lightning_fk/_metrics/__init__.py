"""Layer 2: torchmetrics wrappers around the mathematics."""
