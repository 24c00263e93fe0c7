"""The Lightning callbacks, which only say when the core does what."""
