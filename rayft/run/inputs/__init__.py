"""What a run is made from: its model, data, teacher and functions, each checked and known by its content."""
