"""Turning a checkpoint into something that loads without rayft."""
