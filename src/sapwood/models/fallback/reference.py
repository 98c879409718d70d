"""transformers' own logprobs for a checkpoint, computed with none of Sapwood's kernels."""

from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from sapwood.models.families.foreign.source import load_source, read_source
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings

_EVERY = slice(None)


class Reference:
    def __init__(self, settings: ModelSettings) -> None:
        """Loads no weights yet."""
        self._settings, self._source = settings, read_source(settings)
        self._model_class = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(self._source), None)
        # The original LLaVA has the same model_type as transformers' own, so the name must agree.
        seeing = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(self._source), None)
        if seeing and seeing.__name__ in self._source.architectures:
            self._model_class = seeing
        if self._model_class is None:
            raise StartupError(
                "transformers does not ship this model, so it cannot be the reference"
            )

    @torch.inference_mode()
    def compare(
        self,
        token_ids: list[int],
        tops: list[list[Any]],
        dtype: str,
        device: str,
        places: list[int] | slice = _EVERY,
    ) -> tuple[Tensor, Tensor]:
        """`tops` has (logprob, id) entries, best first, for the token after each of `places`.

        Returns how far each logprob is from transformers', and whether the best token is the same.
        """
        # Its other implementations of attention leave out a soft cap.
        options = self._settings, "eager", getattr(torch, dtype)
        model = load_source(self._model_class, self._source, *options)
        try:
            inputs = torch.tensor([token_ids[:-1]], device=device)
            logits = model.to(device)(input_ids=inputs, use_cache=False).logits[0].cpu()[places]
        except torch.OutOfMemoryError:
            raise StartupError(
                f"too little memory on {device} for transformers: lower --prompt-tokens"
            ) from None
        ours = torch.tensor([[entry[0] for entry in top] for top in tops])
        ids = torch.tensor([[entry[1] for entry in top] for top in tops])
        theirs = logits.float().log_softmax(1).gather(1, ids)
        return (ours - theirs).abs(), logits.gather(1, ids[:, :1])[:, 0] == logits.amax(1)
