"""transformers' own vectors or scores for a checkpoint, computed with none of Sapwood's kernels."""

import inspect

import numpy as np
import torch
from torch import Tensor
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, MODEL_MAPPING
from transformers.utils.logging import set_verbosity_error

from sapwood.kernels.reference.ops import ReferenceOps
from sapwood.models.config import ModelConfig
from sapwood.models.families.foreign.source import load_source, read_source
from sapwood.models.pooling import Pool, PromptRows, stage_tensors
from sapwood.models.weights import Weights
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings

_ZERO = np.zeros(1, np.int32)


class PooledReference:
    """transformers has no pooling, so an embedder's states pass through our own, in float32."""

    def __init__(self, config: ModelConfig, settings: ModelSettings) -> None:
        """Loads no weights yet."""
        self._config, self._settings, self._source = config, settings, read_source(settings)
        embeds = config.task == "embed"
        classes = MODEL_MAPPING if embeds else MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
        self._model_class = classes.get(type(self._source), None)
        if not self._model_class or not (
            embeds or config.architecture == self._model_class.__name__
        ):
            raise StartupError(
                "transformers does not ship this model, so it cannot be the reference"
            )

    @torch.inference_mode()
    def pooled(self, prompts: list[list[int]]) -> Tensor:
        """On the CPU in float32, one prompt at a time."""
        config, settings = self._config, self._settings
        has_pooler = "add_pooling_layer" in inspect.signature(self._model_class.__init__).parameters
        set_verbosity_error()  # or it lists the heads that an embedder leaves out
        options = {"has_other_heads": True} | ({"add_pooling_layer": False} if has_pooler else {})
        model = load_source(
            self._model_class, self._source, settings, "eager", torch.float32, **options
        )
        outputs = [model(torch.tensor([ids]))[0][0] for ids in prompts]
        if config.task != "embed":
            return torch.stack(outputs)
        stored = stage_tensors(config, settings)
        weights = Weights(
            ReferenceOps(),
            torch.device("cpu"),
            torch.float32,
            lambda x, to: to.copy_(stored[x.name]),
        )
        pool = Pool(config, weights)
        return torch.cat(
            [pool(each, None, PromptRows(_ZERO, _ZERO + len(each), _ZERO)) for each in outputs]
        )
