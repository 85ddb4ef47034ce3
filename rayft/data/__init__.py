"""From the files that people have to each rank's share of each step."""
