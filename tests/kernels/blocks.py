"""Random rows in GGUF's block types. The `gguf` package encodes only a few of them."""

import numpy as np
import torch

from sapwood.kernels.blocks import BlockRows
from sapwood.protocol.blocks import BLOCK_TYPES

TYPES = {each.name: each for each in BLOCK_TYPES.values()}
# Where a block's 16-bit floats lie. Random bits there would be of any size, or NaN.
_HALVES = {"Q2_K": [80, 82], "Q3_K": [108], "Q6_K": [208], "TQ1_0": [52], "TQ2_0": [64]}
_HALVES |= {name: [0, 2] for name in ("Q4_1", "Q5_1", "Q4_K", "Q5_K")}


def random_rows(name, rows, width, seed=0):
    """Every code and group's scale is random. The weights' deviation is near width ** -0.5."""
    type, rng = TYPES[name], np.random.default_rng(seed)
    data = rng.integers(0, 256, (rows * width // type.num_weights, type.num_bytes), np.uint8)
    made = BlockRows(type, torch.from_numpy(data).view(rows, -1))
    if name == "MXFP4":
        data[:, 0] = rng.integers(120, 124, len(data))
    elif name == "NVFP4":
        data[:, :4] = rng.integers(4, 16, (len(data), 4))
    elif name == "IQ1_M":  # its scale is spread over the top of four words
        data[:, 55] = data[:, 55] & 15 | 0x10
    else:
        halves = [data[:, at : at + 2].view(np.float16) for at in _HALVES.get(name, [0])]
        for each in halves:
            each[:] = rng.uniform(0.5, 1, each.shape) * rng.choice([-1, 1], each.shape)
        factor = width**-0.5 / float(made.decode().std())
        for each in halves:
            each *= factor
    return made
