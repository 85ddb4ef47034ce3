"""Groups of Ray Train workers: starting them, what they run, and hearing from them."""
