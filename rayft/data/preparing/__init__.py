"""Tokenizing whole sources once, into the cache.

`prepare` lists each `corpus`, finds its folder by its `hashes`, and has `cache` build it: `parts` reads the
files and stores what `tokenizing` gives, and `cache` makes shards of those.
"""
