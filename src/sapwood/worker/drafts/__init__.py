"""Speculation: guesses at the tokens to come, which a step checks along with its own."""
