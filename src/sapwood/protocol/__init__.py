"""Plain data that the other packages exchange."""
