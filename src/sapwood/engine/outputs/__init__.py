"""From a worker's `Event` to a caller's `Delta`."""
