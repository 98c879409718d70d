"""FlashInfer's attention and sampling filters, for those who ask for them. An optional extra."""

from functools import partial
from typing import Any

import flashinfer
import numpy as np
import torch
from torch import Tensor

from sapwood.kernels.interface import Attend, Heads, LayerCache, upload
from sapwood.kernels.reference import sampling
from sapwood.protocol.plan import Plan, ranges

_WORKSPACE_BYTES = 256 << 20


class FlashInferAttention:
    name = "flashinfer"
    replayable = False

    def __init__(self, heads: Heads, device: torch.device, generation: str = "fa2") -> None:
        """The "fa2" kernels suit decoding as well as prompts, and compile sooner than "fa3"."""
        self._generation = generation
        self._heads = heads
        self._workspace = torch.empty(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)
        self._wrappers: dict[tuple[float, int | None], Any] = {}
        self._plan_uploaded = torch.cuda.Event()

    def prepare(self, plan: Plan, num_tokens: int, *, replayed: bool = False) -> Attend:
        # A wrapper stages its plan in one pinned buffer, which the device must have read by now.
        self._plan_uploaded.synchronize()
        return partial(self._attend, plan, set())

    def _attend(
        self,
        plan: Plan,
        planned: set[tuple[float, int | None]],
        queries: Tensor,
        cache: LayerCache,
        scale: float,
        window: int | None = None,
    ) -> Tensor:
        if (scale, window) not in planned:
            self._plan(plan, queries.dtype, scale, window)
            planned.add((scale, window))
        out, real = torch.empty_like(queries), slice(len(plan.token_ids))
        self._wrappers[scale, window].run(queries[real], tuple(cache), out=out[real])
        return out.flatten(1)

    def _plan(self, plan: Plan, dtype: torch.dtype, scale: float, window: int | None) -> None:
        if (scale, window) not in self._wrappers:
            self._wrappers[scale, window] = flashinfer.BatchPrefillWithPagedKVCacheWrapper(
                self._workspace, "HND", backend=self._generation
            )
        full_pages, last_places = np.divmod(plan.starts + plan.counts - 1, plan.page_size)
        pages = plan.pages[ranges(plan.table_offsets, full_pages + 1)]
        self._wrappers[scale, window].plan(
            _bounds(plan.counts),
            _bounds(full_pages + 1),
            upload(pages, self._workspace.device),
            torch.from_numpy(last_places + 1),
            *self._heads,
            plan.page_size,
            causal=True,
            sm_scale=scale,
            window_left=(window or 0) - 1,
            q_data_type=dtype,
        )
        self._plan_uploaded.record()


def _bounds(counts: np.ndarray) -> Tensor:
    return torch.from_numpy(np.append(0, counts).cumsum(dtype=np.int32))


def _kept(scores: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor:
    """Unlike Sapwood's own filters, these keep every token that ties with the last one kept."""
    probs = scores.softmax(-1).nan_to_num(1 / scores.shape[1])
    limits = torch.where(top_k > 0, top_k, scores.shape[1])
    kept: Tensor = flashinfer.sampling.top_k_renorm_probs(probs, limits.flatten()) > 0
    kept &= flashinfer.sampling.top_p_renorm_probs(probs, top_p.flatten().contiguous()) > 0
    return kept & (probs >= min_p * probs.amax(-1, keepdim=True))


# The noise stays Sapwood's, since FlashInfer's draws do not follow a request's own seed.
sample = partial(sampling.sample, find_kept=_kept)
