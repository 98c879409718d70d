"""The parts of a tower whose state stays a grid, [rows, columns, hidden], of any shape."""

import torch
from torch import Tensor

from sapwood.models.vision.towers.layers import squares
from sapwood.models.vision.vit import GridVit


def patches(pixels: Tensor, vit: GridVit) -> Tensor:
    """[rows, columns, colours x frames x pixels]. The last frame stands in for any missing."""
    frames = list(pixels)
    frames += frames[-1:] * (vit.temporal_patch_size - len(frames))
    return squares(torch.stack(frames), vit.patch_size).permute(1, 2, 5, 0, 3, 4).flatten(2)


class GridRope:
    """Half of a head's pairs turn with the patch's row, and half with its column."""

    def __init__(self, grid: Tensor, vit: GridVit) -> None:
        num_pairs = vit.hidden_size // vit.num_heads // 4
        exponents = torch.arange(num_pairs, device=grid.device) / num_pairs
        axes = [torch.arange(length, device=grid.device) for length in grid.shape[:2]]
        places = torch.stack(torch.meshgrid(*axes, indexing="ij"), dim=2)
        angles = (places[..., None] / vit.rope_theta**exponents).flatten(2)[:, :, None]
        self._cosines, self._sines = angles.cos(), angles.sin()  # [rows, columns, 1, head / 2]
        self._num_heads = vit.num_heads

    def rotate(self, qkv: Tensor) -> Tensor:
        """Its queries and keys, in place, and computed in float32."""
        heads = qkv.unflatten(2, (3 * self._num_heads, -1))[:, :, : 2 * self._num_heads]
        first, second = heads.chunk(2, dim=-1)
        turned = torch.addcmul(first * self._cosines, second, self._sines, value=-1)
        second.copy_(torch.addcmul(second * self._cosines, first, self._sines))
        first.copy_(turned)
        return qkv
