"""What can be known before a run starts: whether the machines are fit, and what the run will need."""
