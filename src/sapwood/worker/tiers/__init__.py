"""The cache's lower tiers on one rank: host memory, a folder and Valkey, and the copying."""
