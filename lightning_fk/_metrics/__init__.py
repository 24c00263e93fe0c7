"""The torchmetrics Metrics."""
