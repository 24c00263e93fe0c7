"""Finding the modules to watch, and reading their rows with masks and labels."""
