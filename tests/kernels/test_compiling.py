import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.checkpoints import tiny_checkpoint

pytest.importorskip("triton")

KERNELS = {
    *("norm_kernel", "gate_kernel", "rope_and_store_kernel"),
    *("vector_product_kernel", "matrix_product_kernel"),
    *("attention_kernel", "merge_kernel", "_score_kernel", "_pick_kernel"),
}


@pytest.mark.parametrize(("capability", "shared_kib"), [(90, 227), (89, 99), (80, 163)])
def test_start_up_compiles_every_kernel_and_each_fits_the_card(capability, shared_kib, tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 512, "num_hidden_layers": 1}
    folders = [
        tiny_checkpoint(tmp_path / "qwen3", "qwen3", head_dim=128, **sizes),
        tiny_checkpoint(tmp_path / "mistral", "mistral", head_dim=256, sliding_window=99, **sizes),
    ]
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
