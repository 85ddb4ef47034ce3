"""rayft's tests."""
