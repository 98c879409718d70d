"""A narrow model's products of many rows on sm_90, which end in a gate or in the KV cache.

With few inputs, a pass over a product's results takes up to half as long as the product. Here they
never leave registers. A tile's weights come in *parts*: a head each, or gates and what they gate.
One warp loads, and each group of four is a *consumer*, which multiplies a *strip* of inputs.

The matrix units deal a row's sums out to four threads in pairs. The copy engine shuffles each *run*
of 32 rows of weights so that a thread's pairs are neighbouring outputs, which it stores at once.
"""
