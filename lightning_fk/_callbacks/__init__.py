"""Layer 5: when to do what in a Lightning run."""
