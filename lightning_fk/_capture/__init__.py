"""Finding modules, reading their rows, and running a model in isolation."""
