"""Products with quantised matrices on sm_90, in Gluon.

The weights go on the matrix units' left, which may come from registers, so each is widened where it
is used. Four warps, a *consumer*, take *strips* of 64 rows of weights, a *block* of 128 columns at
a time. Other warps only load, and those that load weights start before the inputs exist.
"""
