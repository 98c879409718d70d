"""FlashInfer's attention and sampling filters, for those who ask for them. An optional extra."""

from functools import partial
from typing import Any

import flashinfer
import numpy as np
import torch
from torch import Tensor

from sapwood.kernels.interface import Attend, Heads, LayerCache, upload
from sapwood.kernels.reference import sampling
from sapwood.kernels.reference.attention import ReferenceAttention
from sapwood.protocol.errors import StartupError
from sapwood.protocol.plan import Plan, ranges

_WORKSPACE_BYTES = 256 << 20
_Options = tuple[float, float | None, int]  # scale, soft cap, column


class FlashInferAttention:
    replayable = False

    def __init__(
        self, heads: Heads, device: torch.device, window: int | None = None, generation: str = "fa2"
    ) -> None:
        """The "fa2" kernels suit decoding as well as prompts, and compile sooner than "fa3"."""
        self._generation = generation
        self._heads = heads
        self._window = window
        self._workspace = torch.empty(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)
        self._wrappers: dict[_Options, Any] = {}
        self._plan_uploaded = torch.cuda.Event()

    def prepare(self, plan: Plan, num_tokens: int, *, replayed: bool = False) -> Attend:
        if plan.last_seen is not None or (self._window and not plan.causal):
            # FlashInfer would need these masks written out, a byte for each query and key.
            return ReferenceAttention(self._workspace.device, self._window).prepare(
                plan, num_tokens
            )
        # A wrapper stages its plan in one pinned buffer, which the device must have read by now.
        self._plan_uploaded.synchronize()
        return partial(self._attend, plan, set())

    def _attend(
        self,
        plan: Plan,
        planned: set[_Options],
        queries: Tensor,
        cache: LayerCache,
        scale: float,
        soft_cap: float | None = None,
        *,
        column: int = 0,
        sinks: Tensor | None = None,
        gates: Tensor | None = None,
        projections: object = None,  # it takes no latent attention
    ) -> Tensor:
        if sinks is not None:  # the first call is the warm-up's
            raise StartupError(
                "--attention-backend flashinfer has no attention sinks, which this model needs: "
                "leave the flag out"
            )
        options = scale, soft_cap, column
        if options not in planned:
            self._plan(plan, queries.dtype, options)
            planned.add(options)
        out, real = torch.empty_like(queries), slice(len(plan.token_ids))
        self._wrappers[options].run(queries[real], tuple(cache), out=out[real])
        return (out if gates is None else out.mul_(gates.sigmoid())).flatten(1)

    def _plan(self, plan: Plan, dtype: torch.dtype, options: _Options) -> None:
        scale, soft_cap, column = options
        if options not in self._wrappers:
            self._wrappers[options] = flashinfer.BatchPrefillWithPagedKVCacheWrapper(
                self._workspace, "HND", backend=self._generation
            )
        full_pages, last_places = np.divmod(plan.starts + plan.counts - 1, plan.page_size)
        # It aligns a chunk's last token with the last key, so earlier pages can be left out.
        first_pages = plan.keys_seen(self._window)[0][plan.token_offsets] // plan.page_size
        num_pages = full_pages + 1 - first_pages
        entries = ranges(first_pages, num_pages) * plan.table_width
        pages = plan.pages[plan.table_offsets.repeat(num_pages) + entries + column]
        self._wrappers[options].plan(
            _bounds(plan.counts),
            _bounds(num_pages),
            upload(pages, self._workspace.device),
            torch.from_numpy(last_places + 1),
            *self._heads[:3],
            plan.page_size,
            causal=plan.causal,
            sm_scale=scale,
            window_left=(self._window or 0) - 1,
            logits_soft_cap=soft_cap,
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
