"""Products of up to 256 rows with 16-bit or fp8 matrices on sm_90, at the speed of memory.

A program multiplies all rows of inputs by a *slab* of weights, which is as high as gives every
processor an equal share. Where slabs would be so thin that fetching the inputs for each took longer
than the weights, a *pair* of programs takes a thicker one, with half of its columns each. Two warps
load *blocks* of 64 columns, and groups of four warps multiply them.

Weights are marked to leave L2 first, so activations stay there, and are seldom written to memory.
That mark, pairs, and heights that are no power of two are beyond Gluon, which here only ties PTX
together. A tensor is [threads, ...], and a scalar may differ between threads.
"""
