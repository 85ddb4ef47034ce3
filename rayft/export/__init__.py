"""Writing a run's weights as files that load without rayft."""
