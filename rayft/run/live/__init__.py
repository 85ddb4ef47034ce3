"""A run that this driver trains: opening it, and keeping its folder in order."""
