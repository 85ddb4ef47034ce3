"""Forking workers from a process that has imported the libraries."""
