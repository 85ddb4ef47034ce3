"""Trying the fast ways to run a model on the real one, before the first step."""
