"""Layer 3: getting features out of a model, with torch alone."""
