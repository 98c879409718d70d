"""A model's input for one step."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from sapwood.kernels.interface import Attend, LayerCache, SelectiveAttend
from sapwood.kernels.packed import AttendPacked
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
    # [outputs] the tokens whose final state is wanted; None for all. Past the last mixer that
    # stores anything the others need no work.
    output_indices: Tensor | None = None
    # (int64 indices, [indices, hidden]): inputs that stand in place of those tokens' embeddings.
    # Each further `hidden` columns are added to the output of one more of the first layers.
    features: tuple[Tensor, Tensor] | None = None
    adapter_slots: Tensor | None = None  # negative for no adapter; None if the step has none
    attend_packed: AttendPacked | None = None  # an encoder's, which has no `paged`
    token_types: Tensor | None = None  # 1 in a pair's second text
    layer_inputs: Tensor | None = None  # [tokens, layers x width], which the decoder fills in

    def selective_from(self, first_layer: int) -> "Batch":
        """From that layer on, only the wanted tokens attend, where the backend can do that."""
        paged = dict(self.paged)
        for index, (cache, slots, attend) in self.paged.items():
            if index >= first_layer and isinstance(attend, SelectiveAttend):
                only = partial(attend.attend_only, self.output_indices)
                paged[index] = PagedLayer(cache, slots, only)
        return replace(self, paged=paged)

    def of_outputs(self, readers: range) -> "Batch":
        """As the wanted tokens see it from here on. Those layers only read others' keys."""
        wanted, num_tokens = self.output_indices, len(self.kv_slots)
        assert wanted is not None
        slots, adapter_slots, layer_inputs = (
            None if each is None else each.index_select(0, wanted)
            for each in (self.kv_slots, self.adapter_slots, self.layer_inputs)
        )
        assert slots is not None
        paged = {}
        for index in readers:
            cache, _, attend = self.paged[index]
            paged[index] = PagedLayer(
                cache, slots, partial(_among, attend, wanted.long(), num_tokens)
            )
        return replace(
            self,
            kv_slots=slots,
            paged=paged,
            adapter_slots=adapter_slots,
            layer_inputs=layer_inputs,
        )


def _among(
    attend: Attend, rows: Tensor, num_tokens: int, queries: Tensor, *args: Any, **options: Any
) -> Tensor:
    """Attention is laid out for the whole step, so the other tokens go along, as zeros."""
    whole = queries.new_zeros(num_tokens, *queries.shape[1:]).index_copy_(0, rows, queries)
    return attend(whole, *args, **options).index_select(0, rows)
