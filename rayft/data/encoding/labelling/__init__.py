"""Rendering a conversation, and finding in the text all that it said, for any chat template."""
