"""`sapwood generate`: answers a file of requests, or the rows of a table, without a server."""
