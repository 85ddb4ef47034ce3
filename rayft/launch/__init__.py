"""Running work on a Ray cluster: the driver, its workers, restarts and resizing."""
