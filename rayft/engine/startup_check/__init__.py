"""The start-up check: it tries rayft's kernels against the model's own code, and keeps what it found."""
