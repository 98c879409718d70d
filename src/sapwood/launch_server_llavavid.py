"""`python -m sapwood.launch_server_llavavid` serves a LLaVA checkpoint as LLaVA-NeXT-Video."""

import argparse
import json
import sys
from collections.abc import Sequence
from typing import Any

from sapwood.cli.main import main

_OVERRIDES_FLAG = "--json-model-override-args"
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
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument(_OVERRIDES_FLAG, dest="overrides", default="{}")
    own, others = parser.parse_known_args(argv)
    try:
        overrides: dict[str, Any] = _AS_VIDEO_MODEL | json.loads(own.overrides)
    except (ValueError, TypeError):
        return list(argv)  # `serve` says what is wrong
    if overrides["num_frames"] == 32:
        overrides = _STRETCHED | overrides
    return [*others, _OVERRIDES_FLAG, json.dumps(overrides)]


if __name__ == "__main__":
    sys.exit(main(["serve", *serve_arguments(sys.argv[1:])]))
