"""What `rayft status` shows."""
