"""Starts workers, routes requests to them, watches them and replaces them."""
