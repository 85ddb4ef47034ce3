"""Everything that knows Ray Train: the cluster, the workers, restarts and resizing."""
