"""Constraints on the output: from a request's words to llguidance's matchers."""
