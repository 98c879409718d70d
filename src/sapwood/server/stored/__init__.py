"""The routes whose data outlives a request: files, batches and Responses."""
