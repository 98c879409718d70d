"""Checks requests, hands them to the worker, and turns its tokens into replies."""
