"""A run's folder: what the run is, who may write to it, and how far it has come."""
