"""What leaves the pool for the cache's lower tiers, and what comes back. Integers and keys only."""
