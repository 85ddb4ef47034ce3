"""Where each parameter's first value comes from, a slice at a time."""
