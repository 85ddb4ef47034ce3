"""For examples that one device cannot hold as they are: sharing a pass, tiles, and host memory."""
