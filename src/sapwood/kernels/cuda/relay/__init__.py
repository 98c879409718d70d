"""Attention's wide tiles on sm_90, in Gluon, where each warp can be given a job of its own.

A program stays on its processor, and takes tile after tile. Two warps fetch queries, and one keys
and values, into rings of shared memory, and all run ahead into the next tile. A *consumer* attends
for 64 of a tile's rows. Consumers take turns at the matrix units, so that those have work during
every softmax.

Tiles and results are those of `paged`.
"""
