"""The single checks, each of which can run in a process of its own."""
