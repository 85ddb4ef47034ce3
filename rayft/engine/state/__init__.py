"""Getting the trained state out of the workers."""
