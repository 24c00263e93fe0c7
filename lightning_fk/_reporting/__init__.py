"""Layer 4: turning results into histograms and pictures."""
