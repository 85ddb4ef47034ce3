"""Tokenizing whole sources once, into the cache."""
