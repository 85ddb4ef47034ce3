"""Which nodes to use, and when."""
