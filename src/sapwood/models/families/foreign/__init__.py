"""The family of a model that runs with transformers' code: `fallback` then runs it."""
