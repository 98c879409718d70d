"""Measures speed: an `Engine` against its device's roofline, or any server under load."""
