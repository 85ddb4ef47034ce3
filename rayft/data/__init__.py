"""From the user's files to each rank's share of each step."""
