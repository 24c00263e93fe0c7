"""What is wrong with a run: signs are read as it goes, and rules turn them into findings."""
