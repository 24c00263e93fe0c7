"""Drawing the probe's samples, running the model apart from its training, and drift."""
