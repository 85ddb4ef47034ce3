"""A run that is only read: its status, and its saved weights."""
