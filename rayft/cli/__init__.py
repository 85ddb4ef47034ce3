"""The command line: parse and print. Heavy imports stay inside the commands."""
