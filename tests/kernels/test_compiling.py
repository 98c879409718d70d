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
LATENT_MIXTURE = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": None,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
    "first_k_dense_replace": 0,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "n_group": 4,
    "topk_group": 2,
}
KERNELS = {
    *("norm_kernel", "activation_kernel", "rope_and_store_kernel"),
    *("vector_product_kernel", "matrix_product_kernel"),
    *("attention_kernel", "merge_kernel", "_score_kernel", "_pick_kernel"),
}
LATENT_MIXTURE_KERNELS = {
    *("store_latent_kernel", "router_kernel", "route_kernel", "sum_pairs_kernel"),
    *("pair_gate_up_kernel", "pair_down_kernel", "listed_product_kernel"),
}


@pytest.mark.parametrize(
    ("capability", "shared_kib", "models"),
    [
        (90, 227, [USUAL, WIDE_HEADS, UNALIGNED, LATENT_MIXTURE]),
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
    expected = KERNELS | (LATENT_MIXTURE_KERNELS if LATENT_MIXTURE in models else set())
    assert set(names) == expected - ({"matrix_product_kernel"} if capability < 90 else set())
    assert max(shared_bytes) <= shared_kib * 1024
    if capability == 90:
        assert all("griddepcontrol" in used for used in features)
        assert ["wgmma", "griddepcontrol", "cp.async.bulk"] in features
    else:
        assert not any(features)
