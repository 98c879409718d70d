"""`python -m sapwood.launch_server_llavavid` serves a LLaVA checkpoint as LLaVA-NeXT-Video."""

import json
import sys
from collections.abc import Sequence
from typing import Any

from sapwood.cli.flags import settings_from_argv
from sapwood.cli.main import main
from sapwood.protocol.errors import StartupError

_YI_IMAGE_TOKEN = 64002  # the 34B model is built on Yi, and its config does not state this
_AS_VIDEO_MODEL = {
    "architectures": ["LlavaVidForCausalLM"],
    "model_type": "llavavid",
    "mm_spatial_pool_stride": 2,
    "num_frames": 16,
}
# 32 frames overflow the 4096 tokens that these models were trained on.
_STRETCHED = {
    "rope_scaling": {"rope_type": "linear", "factor": 2, "original_max_position_embeddings": 4096},
    "max_sequence_length": 8192,
}


def serve_arguments(argv: Sequence[str]) -> list[str]:
    """Adds the model's overrides to the flags of `sapwood serve`. The user's own win."""
    try:
        settings = settings_from_argv(argv)
    except StartupError:
        return list(argv)  # `serve` says what is wrong
    overrides: dict[str, Any] = _AS_VIDEO_MODEL | json.loads(settings.json_model_override_args)
    if overrides["num_frames"] == 32:
        overrides = _STRETCHED | overrides
    if "34b" in settings.model_path.lower():
        overrides.setdefault("image_token_index", _YI_IMAGE_TOKEN)
    return [*argv, "--json-model-override-args", json.dumps(overrides)]


if __name__ == "__main__":
    sys.exit(main(["serve", *serve_arguments(sys.argv[1:])]))
