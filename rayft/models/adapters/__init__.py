"""What LoRA adds to a model."""
