"""Says which products the kernel takes, and launches it."""

from torch import Tensor
from triton import cdiv
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from sapwood.kernels.cuda.launch import Launcher
from sapwood.kernels.cuda.operands import Ending
from sapwood.kernels.cuda.shapes import tall as shapes
from sapwood.kernels.cuda.shapes.tall import TallShape
from sapwood.kernels.cuda.tall.geometry import BLOCK, RUN, STRIP, HeadPlaces, TallTiling
from sapwood.kernels.cuda.tall.kernel import tall_product_kernel
from sapwood.kernels.interface import HeadNorms, LayerCache

_SWIZZLED = {rank: gl.NVMMASharedLayout(128, 16, rank=rank) for rank in (2, 5)}


class TallProducts:
    def __init__(self, launch: Launcher, invariant: bool) -> None:
        self._launch = launch
        self._is_usable = launch.has_wgmma and not invariant

    def gated_shape(self, num_rows: int, weight: Tensor, ending: Ending) -> TallShape | None:
        """For `multiply`. None leaves it to other kernels."""
        is_gate = ending.gated and ending.residual is None and len(weight) % (2 * RUN.value) == 0
        if not (is_gate and self._takes(weight)):
            return None
        return shapes.gated_shape(num_rows, weight.shape[1])

    def storing_shape(
        self, weight: Tensor, rotation: Tensor, cache: LayerCache, head_norms: HeadNorms
    ) -> TallShape | None:
        """The same for `store`."""
        _, num_kv, _, size = cache.keys.shape
        turns_whole = size in (64, 128) and rotation.shape[1] == size
        is_usual = turns_whole and cache.keys.dtype == weight.dtype and _are_usual(head_norms)
        if not (is_usual and self._takes(weight)):
            return None
        sizes = len(rotation), len(weight), weight.shape[1], num_kv, size
        return shapes.storing_shape(self._launch.card, *sizes)

    def multiply(self, x: Tensor, weight: Tensor, ending: Ending, shape: TallShape) -> Tensor:
        out = ending.result(x, len(x), len(weight))
        tiling = TallTiling(*shape, x.shape[1], out.shape[1], ending.activation, None)
        return self._run(x, weight, ending.bias, out, (), tiling)

    def store(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        rotation: Tensor,
        cache: LayerCache,
        slots: Tensor,
        head_norms: HeadNorms,
        shape: TallShape,
    ) -> Tensor:
        """As `Ops.project_and_store`, of normed inputs."""
        (_, num_kv, page_size, size), norms = cache.keys.shape, list(filter(None, head_norms))
        heads = HeadPlaces(len(weight) // size - 2 * num_kv, num_kv, page_size, cache.page_rows[0])
        queries, eps = x.new_empty(len(x), heads.num_query, size), norms[0].eps if norms else 0.0
        storing = rotation, slots, tuple(each.weight for each in norms), eps, *cache
        tiling = TallTiling(*shape, x.shape[1], len(weight), None, heads)
        return self._run(x, weight, bias, queries, storing, tiling)

    def _takes(self, weight: Tensor) -> bool:
        return self._is_usable and weight.itemsize == 2 and weight.shape[1] % 8 == 0

    def _run(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        out: Tensor,
        storing: tuple[object, ...],
        tiling: TallTiling,
    ) -> Tensor:
        # [run, a thread's pair, thread, row of the pair, inputs]
        shuffled = weight.view(-1, 4, 4, 2, x.shape[1]).transpose(1, 2)
        box = [tiling.part_rows // RUN.value, 4, 4, 2, BLOCK.value]
        num_tiles = cdiv(len(x), tiling.block_rows) * tiling.num_out_blocks
        self._launch(
            tall_product_kernel,
            (min(num_tiles, self._launch.card.num_processors),),
            TensorDescriptor.from_tensor(x, [STRIP.value, BLOCK.value], _SWIZZLED[2]),
            TensorDescriptor.from_tensor(shuffled, box, _SWIZZLED[5]),
            *(bias, out, storing, len(x), tiling),
            maxnreg=168 if tiling.num_consumers == 2 else 128,  # which the warps reshare
        )
        return out


def _are_usual(head_norms: HeadNorms) -> bool:
    """None, or RMS norms of queries and keys that differ only in their weights' values."""
    query, key, value = head_norms
    if query is None or key is None or value is not None:
        return not any(head_norms)
    are_alike = query.eps == key.eps and query.weight.dtype == key.weight.dtype
    return are_alike and not query.centered and query.weight.ndim == 1
