"""`python -m sapwood.launch_server_llavavid` serves a LLaVA checkpoint as LLaVA-NeXT-Video."""

import argparse
import json
import sys
from collections.abc import Sequence
from typing import Any

from sapwood.cli.main import main

_FRAMES_IN_TRAINED_LENGTH = 16


def video_arguments(argv: Sequence[str]) -> list[str]:
    """The flags of `sapwood serve`, with the overrides added. The user's own win."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--json-model-override-args", default="{}")
    parser.add_argument("--num-frames", type=int, default=_FRAMES_IN_TRAINED_LENGTH)
    own, others = parser.parse_known_args(argv)
    try:
        given = {"num_frames": own.num_frames} | json.loads(own.json_model_override_args)
    except (ValueError, TypeError):
        return [
            *others,
            "--json-model-override-args",
            own.json_model_override_args,
        ]  # refused there

    overrides: dict[str, Any] = {
        "architectures": ["LlavaVidForCausalLM"],
        "model_type": "llavavid",
        "mm_spatial_pool_stride": 2,
    }
    if given["num_frames"] == 2 * _FRAMES_IN_TRAINED_LENGTH:
        overrides["rope_scaling"] = {"rope_type": "linear", "factor": 2.0}
    return [*others, "--json-model-override-args", json.dumps(overrides | given)]


if __name__ == "__main__":
    sys.exit(main(["serve", *video_arguments(sys.argv[1:])]))
