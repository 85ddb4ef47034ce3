"""Fine-tune Hugging Face models on a Ray cluster whose machines come and go."""
