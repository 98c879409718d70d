"""Attention over pages on any card, for the tiles that `tiles.lay_out` packs, and their merge.

Scores are kept in base 2. One source serves decoding, prompts and shared prefixes.
"""
