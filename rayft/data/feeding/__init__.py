"""Each rank's share of each step."""
