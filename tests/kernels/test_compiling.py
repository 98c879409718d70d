import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

COMMON = {
    "architectures": ["MistralForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "sliding_window": None,
}
USUAL = {"head_dim": 128, "architectures": ["Qwen3ForCausalLM"]}
WIDE_HEADS = {"head_dim": 256, "sliding_window": 99}
UNALIGNED = {"head_dim": 20}
WIDEST = {"head_dim": 256, "dtype": "float32"}
KERNELS = {
    *("norm_kernel", "activation_kernel", "rope_and_store_kernel"),
    *("vector_product_kernel", "matrix_product_kernel"),
    *("attention_kernel", "merge_kernel", "_score_kernel", "_pick_kernel"),
}


@pytest.mark.parametrize(
    ("capability", "shared_kib", "models"),
    [
        (90, 227, [USUAL, WIDE_HEADS, UNALIGNED]),
        (89, 99, [USUAL, WIDE_HEADS, WIDEST]),
        (80, 163, [USUAL]),
    ],
)
def test_start_up_compiles_every_kernel_and_each_fits_the_card(
    capability, shared_kib, models, tmp_path
):
    folders = []
    for index, fields in enumerate(models):
        folders.append(tmp_path / str(index))
        folders[-1].mkdir()
        (folders[-1] / "config.json").write_text(json.dumps(COMMON | fields))
    result = subprocess.run(
        [
            sys.executable,
            "-m",
            "tests.kernels.compile_for",
            str(capability),
            str(shared_kib),
            *folders,
        ],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=Path(__file__).parents[2],
        stdout=subprocess.PIPE,
        check=True,
    )
    names, shared_bytes, features = zip(*map(json.loads, result.stdout.splitlines()), strict=True)
    assert set(names) == KERNELS - ({"matrix_product_kernel"} if capability < 90 else set())
    assert max(shared_bytes) <= shared_kib * 1024
    if capability == 90:
        assert all("griddepcontrol" in used for used in features)
        assert ["wgmma", "griddepcontrol", "cp.async.bulk"] in features
    else:
        assert not any(features)
