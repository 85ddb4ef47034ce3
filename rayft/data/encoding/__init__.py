"""From a row to token ids and labels."""
