"""A run's metrics and events, as its folder holds them."""
