"""Joining or starting a cluster, and its nodes with their agents."""
