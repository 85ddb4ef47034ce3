"""What the general rules of shrinking get wrong, by model type."""

SETTINGS = {}
