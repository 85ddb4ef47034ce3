"""Typed settings, from YAML, overrides or Python."""
