"""Rope, the KV store, attention and its merge in one launch, for a step of a few tokens.

Such a step is bound by the time from one kernel's end to the next one's, and not by its reading.
So the keys of earlier steps wait on the chip until the queries exist. The step's own *fresh* keys
are not read from the cache at all: the program that joins a head's parts makes and weighs them,
while the tiles are at work.
"""
