"""`rayft doctor`: whether the machines are fit for a run."""
