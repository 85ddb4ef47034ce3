"""From examples to a loss: packing, attention, fused blocks and the head."""
