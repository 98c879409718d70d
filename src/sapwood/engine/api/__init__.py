"""What callers use: the offline `Engine`, and the work that it shares with the server."""
