"""What a run minimises: one file for each objective."""
