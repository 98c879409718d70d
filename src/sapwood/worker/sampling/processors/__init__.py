"""Custom logit processors: the operator's code, which requests choose by name."""
