"""HTTP itself: connections, access, routing, bodies, errors and event streams."""
