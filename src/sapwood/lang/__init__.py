"""The language: programs that prompt a model. Loads no torch."""
