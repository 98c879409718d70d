"""vLLM's --speculative-config, as our settings."""

import logging
from typing import Any

from sapwood.protocol.settings.option import flag_of, json_object

logger = logging.getLogger(__name__)

_NAME = "speculative_config"
_METHODS = {
    "ngram": "ngram",
    "ngram_gpu": "ngram",
    "draft_model": "standalone",
    "eagle": "eagle",
    "eagle3": "eagle3",
    "mtp": "nextn",
}


def from_speculative_config(given: object) -> dict[str, Any]:
    """By the settings' names, and unchecked."""
    config = json_object(_NAME, given)
    method, model = config.pop("method", None), config.pop("model", None)
    if model in ("ngram", "[ngram]"):
        method, model = "ngram", None
    if method is None:  # vLLM too goes by the model's name
        method = (
            "mtp" if model is None else "eagle" if "eagle" in str(model).lower() else "draft_model"
        )
    algorithm = _METHODS.get("mtp" if str(method).endswith("_mtp") else str(method))
    if algorithm is None:
        raise ValueError(
            f"{_NAME}: its method must be one of {', '.join(_METHODS)}, not {method!r}"
        )
    is_head = algorithm not in ("ngram", "standalone")
    length = "speculative_num_steps" if is_head else "speculative_num_draft_tokens"
    ours = {
        "speculative_algorithm": algorithm,
        "speculative_draft_model_path": model,
        "speculative_draft_model_revision": config.pop("revision", None),
        length: config.pop("num_speculative_tokens", None),
    }
    if config:  # no answer depends on any
        logger.warning("%s has keys with no effect: %s", flag_of(_NAME), ", ".join(config))
    return {name: value for name, value in ours.items() if value is not None}
