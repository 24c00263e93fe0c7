"""Turning results into alerts, pictures and what TensorBoard shows."""
