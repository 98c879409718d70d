"""The page at the server's root: static files, and one route that tells it what goes on."""
