"""Finding sources and reading their rows. Nothing here knows about tokens."""
