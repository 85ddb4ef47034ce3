"""What a machine has: packages, GPUs and a Ray cluster to join. Nothing heavy is imported."""
