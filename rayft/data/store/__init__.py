"""The stored formats of tokenized data: shards, and the order of their examples."""
