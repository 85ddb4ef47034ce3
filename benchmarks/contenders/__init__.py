"""The trainers that benchmarks compare. Each takes a `Trial` and gives a `Result`."""
