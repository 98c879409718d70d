"""transformers' own logprobs for a checkpoint, computed with none of Sapwood's kernels."""

import inspect
import logging
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoImageProcessor,
)

from sapwood.models.checkpoint import Checkpoint
from sapwood.models.config_files import first_line
from sapwood.models.families.foreign.source import load_source, read_source
from sapwood.models.vision.pixels import PREPROCESSOR_FILES
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings

logger = logging.getLogger(__name__)

_EVERY = slice(None)


class ProcessedImage(NamedTuple):
    inputs: dict[str, Any]  # from `Reference.process`
    places: list[int]  # of the tokens that its features replace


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
        # Its other implementations of attention leave out a soft cap.
        self._load = cache(partial(load_source, self._model_class, self._source, settings, "eager"))

    def process(self, image: Any) -> dict[str, Any] | None:
        """What transformers' image processor makes of it, or None if that cannot be loaded."""
        checkpoint = Checkpoint.of(self._settings)
        try:
            processor = AutoImageProcessor.from_pretrained(
                checkpoint.fetch(PREPROCESSOR_FILES), backend="pil", trust_remote_code=False
            )
            overrides = checkpoint.configs()[0].get("image_processor", {})
            return dict(processor(image, return_tensors="pt", **overrides))
        except (ImportError, OSError, ValueError) as error:
            logger.warning("transformers has no image processor for it: %s", first_line(error))
            return None

    @torch.inference_mode()
    def compare(
        self,
        token_ids: list[int],
        tops: list[list[Any]],
        dtype: str,
        device: str,
        places: list[int] | slice = _EVERY,
        image: ProcessedImage | None = None,
    ) -> tuple[Tensor, Tensor]:
        """`tops` has (logprob, id) entries, best first, for the token after each of `places`.

        Returns how far each logprob is from transformers', and whether the best token is the same.
        """
        model, inputs = self._load(getattr(torch, dtype)), self._inputs(token_ids[:-1], image)
        try:
            logits = _logits(model, inputs, device)
        except torch.OutOfMemoryError:
            logger.warning("transformers does not fit on %s, so it runs on the CPU", device)
            logits = _logits(model, inputs, "cpu")
        logits = logits[places]
        ours = torch.tensor([[entry[0] for entry in top] for top in tops])
        ids = torch.tensor([[entry[1] for entry in top] for top in tops])
        theirs = logits.float().log_softmax(1).gather(1, ids)
        return (ours - theirs).abs(), logits.gather(1, ids[:, :1])[:, 0] == logits.amax(1)

    def _inputs(self, token_ids: list[int], image: ProcessedImage | None) -> dict[str, Any]:
        ids = torch.tensor([token_ids])
        if image is None:
            return {"input_ids": ids}
        types = torch.zeros_like(ids)
        ids[0, image.places], types[0, image.places] = self._source.image_token_id, 1
        given = image.inputs | {
            "input_ids": ids,
            "token_type_ids": types,
            "mm_token_type_ids": types,
        }
        taken = inspect.signature(self._model_class.forward).parameters
        return {name: x for name, x in given.items() if name in taken}


def _logits(model: Any, inputs: dict[str, Tensor], device: str) -> Tensor:
    moved = {
        name: x.to(device, model.dtype if x.is_floating_point() else None)
        for name, x in inputs.items()
    }
    try:
        logits: Tensor = model.to(device)(**moved, use_cache=False).logits[0]
    except ValueError as error:  # such as for an image of another number of tokens
        raise StartupError(f"transformers refuses the prompt: {first_line(error)}") from error
    return logits.cpu()
