"""The torchmetrics Metrics, which wrap an Accumulator."""
