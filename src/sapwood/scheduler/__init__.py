"""Decides what each step computes, and who holds which page. Integers only."""
