"""Tools for a trained model, with no Trainer."""
