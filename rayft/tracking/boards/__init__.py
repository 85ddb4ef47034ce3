"""Weights & Biases and TensorBoard, which get a run's steps and nothing that rayft reads back."""
