"""Using a trained run: generating, and scoring."""
