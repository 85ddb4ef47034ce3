"""Building a model without its weights, reading slices of them, and computing its loss."""
