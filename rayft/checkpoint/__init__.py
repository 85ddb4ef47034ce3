"""Checkpoints that know no backend and no world size."""
