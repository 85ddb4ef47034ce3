"""The training loop. It needs a process group, a feed of examples and somewhere to report."""
