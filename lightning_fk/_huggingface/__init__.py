"""What the callback in `lightning_fk.huggingface` needs to follow a `transformers.Trainer`."""
