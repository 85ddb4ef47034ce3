"""A model's stored files: finding them, and reading their tensors."""
