"""Moments, the kernel, summaries, norms and label statistics, from tensors alone."""
