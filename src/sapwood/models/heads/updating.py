"""A draft head's part in an update of the model's weights."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from sapwood.models.checkpoint import Checkpoint
from sapwood.models.config import ModelConfig
from sapwood.models.decoder import Decoder
from sapwood.models.heads.loading import outline_head, read_mtp
from sapwood.models.heads.mtp import arrange_mtp, mtp_pattern
from sapwood.models.linear import Linear, Part, Stack
from sapwood.models.quantized.encoded import Stored, drop_blank_biases
from sapwood.models.quantizer import Quantizer
from sapwood.protocol.settings import ModelSettings


class HeadUpdates:
    """An MTP head takes those of its tensors that an update brings, and keeps the others.

    Any head follows what it borrows or copies of the model. Without a head, all here is empty.
    """

    def __init__(self, model: Decoder) -> None:
        head, self._form = model.draft_head, (model.weights.device, model.weights.dtype)
        self._spec = head.spec if head and head.spec.kind == "MTP" else None
        self._linears = set(head.weights.linears) if head else set()
        self._quantizer = Quantizer(head.spec.config, None, *self._form) if head else None
        self.holders = head.weights.holders if head else {}
        whole = outline_head(self._spec).weights.holders if self._spec else {}
        self.shapes = {name: held[0][1].shape for name, held in whole.items()}

    def checkpoint(self, config: ModelConfig, settings: ModelSettings) -> Stored:
        """Its tensors in another checkpoint of the model, whose config that is."""
        if (spec := self._spec) is None:
            return {}
        own = replace(spec.config, quantization_config=config.quantization_config)
        spec = replace(spec, checkpoint=Checkpoint.of(settings), config=own)
        stored = read_mtp(spec, settings, Quantizer(own, None, *self._form)).tensors or {}
        drop_blank_biases(stored, self.shapes)
        return stored

    def named(self, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        if (spec := self._spec) is None:
            return {}
        return arrange_mtp(dict(tensors), mtp_pattern(spec.index), spec.index)

    def own_pieces(self, name: str) -> list[tuple[Linear | Stack, Part]]:
        """None of a rounded copy."""
        return self.holders.get(name, []) if name in self.shapes else []

    def quantizer_of(self, linear: Linear) -> Quantizer | None:
        """A head may be rounded where its model is not."""
        return self._quantizer if linear in self._linears else None
