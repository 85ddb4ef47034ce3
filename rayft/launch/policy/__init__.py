"""Pure decisions: sizing, retries, memory back-off, hangs and the cause of a failure."""
