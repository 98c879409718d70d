"""A model's input for one step."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from sapwood.kernels.interface import Attend, LayerCache
from sapwood.kernels.recurrence import LayerState, Recur


class PagedLayer(NamedTuple):
    """An attention layer's part of a step."""

    cache: LayerCache
    kv_slots: Tensor  # int32 [tokens], negative for padding
    attend: Attend


class RecurrentLayer(NamedTuple):
    """A recurrent layer's part of a step."""

    state: LayerState
    recur: Recur


@dataclass(frozen=True)
class Batch:
    """The tensors are int32 [tokens] unless noted."""

    token_ids: Tensor
    positions: Tensor  # for rope only; [3, tokens] where a prompt's images have axes of their own
    prompt_lens: Tensor  # of the token's sequence: some rope scalings depend on it
    kv_slots: Tensor  # of the layers that keep every token. A negative one marks padding.
    paged: dict[int, PagedLayer]  # by layer, as is the next
    recurrent: dict[int, RecurrentLayer]
    # [outputs] the tokens whose final state is wanted; None for all. Past the last layer's
    # mixer the others need no work.
    output_indices: Tensor | None = None
    # (int64 indices, [indices, hidden]): inputs that stand in place of those tokens' embeddings.
    # Each further `hidden` columns are added to the output of one more of the first layers.
    features: tuple[Tensor, Tensor] | None = None
    adapter_slots: Tensor | None = None  # negative for no adapter; None if the step has none
