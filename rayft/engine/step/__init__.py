"""One step's work: cutting it into passes, running them, and judging the result."""
