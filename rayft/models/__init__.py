"""What a model is: its files, tokenizer, adapters, and its skeleton without weights."""
