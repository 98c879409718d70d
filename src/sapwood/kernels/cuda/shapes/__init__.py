"""Tile shapes, as rules. Nothing is tuned at start-up.

They were fitted on an H100, where `benchmarks/tiles.py` times their neighbours. Those for other
cards follow from them, and from the shared memory that such a card has.
"""
