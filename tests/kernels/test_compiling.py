import ast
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
BOTH_WAYS = {"architectures": ["MistralModel"], "is_causal": False, "sliding_window": 99}
UNALIGNED = {"head_dim": 20}
WIDEST = {"head_dim": 256, "dtype": "float32"}
LATENT_MIXTURE = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": None,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "first_k_dense_replace": 0,
    "n_routed_experts": 16,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "n_group": 4,
    "topk_group": 2,
}
GPT_OSS = {
    "architectures": ["GptOssForCausalLM"],
    "intermediate_size": 320,
    "num_local_experts": 32,
    "sliding_window": 99,
    "quantization_config": {"quant_method": "mxfp4"},
}
GEMMA4 = {
    "architectures": ["Gemma4ForCausalLM"],
    "hidden_size": 2816,
    "num_hidden_layers": 3,
    "num_kv_shared_layers": 1,
    "layer_types": ["sliding_attention", "full_attention", "full_attention"],
    "sliding_window": 99,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_global_key_value_heads": 2,
    "attention_k_eq_v": True,
    "vocab_size_per_layer_input": 256,
    "max_position_embeddings": 4096,
    "final_logit_softcapping": 30.0,
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 2,
    "moe_intermediate_size": 704,
}
KERNELS = {
    *("norm_kernel", "activation_kernel", "rope_and_store_kernel"),
    *("vector_product_kernel", "matrix_product_kernel"),
    *("attention_kernel", "merge_kernel", "fused_attention_kernel", "shift_kernel"),
    *("_score_kernel", "_pick_kernel"),
}
LATENT_MIXTURE_KERNELS = {
    *("store_latent_kernel", "router_kernel", "route_kernel", "sum_pairs_kernel"),
    *("pair_up_kernel", "pair_down_kernel", "listed_product_kernel", "grouped_product_kernel"),
}


def compile_all(capability, shared_kib, models, tmp_path, **settings):
    folders = []
    for index, fields in enumerate(models):
        folders.append(tmp_path / str(index))
        folders[-1].mkdir()
        (folders[-1] / "settings.json").write_text(json.dumps(settings))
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
    return zip(*map(json.loads, result.stdout.splitlines()), strict=True)


@pytest.mark.parametrize(
    ("capability", "shared_kib", "models"),
    [
        (90, 227, [USUAL, WIDE_HEADS, UNALIGNED, BOTH_WAYS, LATENT_MIXTURE]),
        (89, 99, [USUAL, WIDE_HEADS, WIDEST]),
        (80, 163, [USUAL]),
    ],
)
def test_start_up_compiles_every_kernel_and_each_fits_the_card(
    capability, shared_kib, models, tmp_path
):
    names, shared_bytes, features = compile_all(capability, shared_kib, models, tmp_path)
    expected = KERNELS | (LATENT_MIXTURE_KERNELS if LATENT_MIXTURE in models else set())
    if capability == 90:
        expected |= {"relay_kernel", "queued_kernel"}
        expected |= {"staged_product_kernel", "diagonal_product_kernel"}
    expected |= {"packed_attention_kernel", "turn_heads_kernel"} if BOTH_WAYS in models else set()
    # With the matrix kernel, so small a gated product never needs a pass of its own.
    unused = "matrix_product_kernel" if capability < 90 else "activation_kernel"
    assert set(names) == expected - {unused}
    assert max(shared_bytes) <= shared_kib * 1024
    if capability == 90:
        alone = {x for x, used in zip(names, features, strict=True) if "griddepcontrol" not in used}
        assert alone == {"shift_kernel"}
        assert ["wgmma", "griddepcontrol", "cp.async.bulk"] in features
    else:
        assert not any(features)


@pytest.mark.long
@pytest.mark.parametrize(
    ("capability", "shared_kib", "model", "settings", "kernels"),
    [
        (
            *(90, 227, USUAL),
            {
                "quantization": "fp8",
                "kv_cache_dtype": "fp8_e4m3",
                "enable_lora": True,
                "max_lora_rank": 16,
            },
            {"inputs_kernel", "quantized_vector_kernel", "down_kernel", "up_kernel"},
        ),
        (
            *(80, 163, USUAL),
            {"quantization": "fp8", "kv_cache_dtype": "fp8_e5m2"},
            {"quantized_vector_kernel", "tiled_product_kernel", "widen_kernel"},
        ),
        (
            *(89, 99, LATENT_MIXTURE),
            {"torchao_config": "int4wo-32", "enable_deterministic_inference": True},
            {"tiled_product_kernel"},
        ),
        (90, 227, GPT_OSS, {}, {"planar_product_kernel", "fp4_pair_kernel", "grouped_fp4_kernel"}),
        (89, 99, GPT_OSS, {}, {"planar_product_kernel", "fp4_pair_kernel"}),
        (
            *(90, 227, LATENT_MIXTURE),
            {"enable_lora": True, "max_lora_rank": 16, "lora_target_modules": ["all"]},
            {"listed_product_kernel", "down_kernel", "up_kernel"},
        ),
        (100, 227, LATENT_MIXTURE, {}, {"attention_kernel"}),
        (90, 227, {"architectures": ["MPNetModel"], "head_dim": 64}, {}, {"norm_kernel"}),
        (89, 99, BOTH_WAYS | WIDE_HEADS, {}, {"packed_attention_kernel"}),
        (90, 227, GEMMA4, {}, {"add_branches_kernel", "multiply_kernel", "soft_cap_kernel"}),
    ],
)
def test_so_it_does_with_quantisation_adapters_and_deterministic_inference(
    capability, shared_kib, model, settings, kernels, tmp_path
):
    names, shared_bytes, _ = compile_all(capability, shared_kib, [model], tmp_path, **settings)
    assert kernels <= set(names)
    assert max(shared_bytes) <= shared_kib * 1024


RECURRENT_KERNELS = "convolution", "block_scan", "token_scan", "gated_norm"
DELTA = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
MAMBA = {
    "architectures": ["NemotronHForCausalLM"],
    "num_hidden_layers": 3,
    "hybrid_override_pattern": "M*M",
    "mamba_num_heads": 16,
    "mamba_head_dim": 80,
    "n_groups": 2,
}


@pytest.mark.long
@pytest.mark.parametrize(
    ("capability", "shared_kib", "model"), [(90, 227, DELTA), (89, 99, DELTA), (80, 163, MAMBA)]
)
def test_recurrent_layers_share_one_variant_of_each_kernel(capability, shared_kib, model, tmp_path):
    names, shared_bytes, _ = compile_all(capability, shared_kib, [model], tmp_path)
    for kernel in *RECURRENT_KERNELS, "delta_mixing" if model is DELTA else "ssd_mixing":
        assert names.count(f"{kernel}_kernel") == 1
    assert max(shared_bytes) <= shared_kib * 1024


def test_no_loop_is_bounded_by_what_an_outer_loop_carries():
    """Triton 3.6 may freeze such a variable at its first value, which no interpreter shows."""

    def names(nodes, context):
        every = (each for node in nodes for each in ast.walk(node))
        return [x for x in every if isinstance(x, ast.Name) and isinstance(x.ctx, context)]

    def carried_bounds(outer):
        stores = names(outer.body, ast.Store)
        for inner in (x for node in outer.body for x in ast.walk(node) if isinstance(x, ast.For)):
            for bound in names([inner.iter], ast.Load):
                lines = [x.lineno for x in stores if x.id == bound.id]
                if lines and min(lines) > inner.lineno:
                    yield bound.id

    frozen = "for a in b:\n for c in range(start, a): pass\n start = a"
    assert [*carried_bounds(ast.parse(frozen).body[0])] == ["start"]
    for path in (Path(__file__).parents[2] / "src/sapwood/kernels/cuda").rglob("*.py"):
        loops = (x for x in ast.walk(ast.parse(path.read_text())) if isinstance(x, ast.For))
        assert not [name for loop in loops for name in carried_bounds(loop)], path
