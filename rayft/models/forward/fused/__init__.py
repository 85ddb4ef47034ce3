"""A faster forward and backward pass for blocks that are built like Llama's."""
