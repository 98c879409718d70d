"""Runs a model that has no family here with transformers' code, on our attention and cache."""
