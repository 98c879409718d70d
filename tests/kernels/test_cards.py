"""Every kernel compiles for every card that Sapwood takes, and fits its shared memory."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kernels import test_compiling as models
from tests.kernels.test_compiling import compile_all

SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
# Those that only some cards run.
CARDS_OF = {
    "matrix_product_kernel": {90, 100},
    "staged_product_kernel": {90, 100},
    "diagonal_product_kernel": {90, 100},
    "relay_kernel": {90},
    "queued_kernel": {90},
    "grouped_product_kernel": {90},
    "grouped_fp4_kernel": {90},
    "strip_product_kernel": {90},
    "slab_product_kernel": {90},
    "tall_product_kernel": {90},
    "tiled_product_kernel": set(SHARED_KIB) - {90},
    "widen_kernel": set(SHARED_KIB) - {90},
}
BLOCKS_KERNELS = {
    "move_bits_kernel",
    "coded_vector_kernel",
    "planar_product_kernel",
    "widen_rows_kernel",
}
LARGE = models.USUAL | {"hidden_size": 4096, "intermediate_size": 4096, "num_attention_heads": 8}
NVFP4 = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}
ADAPTERS = {"enable_lora": True, "max_lora_rank": 16, "lora_target_modules": ["all"]}
# A config, its settings, and the kernels that it is here for.
CASES = {
    "plain": (
        LARGE,
        {},
        {*models.KERNELS, "relay_kernel", "staged_product_kernel", "slab_product_kernel"},
    ),
    "small": (
        models.USUAL | {"hidden_size": 1024, "intermediate_size": 3072},
        {},
        {
            "staged_product_kernel",
            "diagonal_product_kernel",
            "queued_kernel",
            "tall_product_kernel",
        },
    ),
    "wide_heads": (models.WIDE_HEADS, {}, {"attention_kernel"}),
    "float32": (models.WIDEST, {}, {"attention_kernel"}),
    "both_ways": (models.BOTH_WAYS, {}, {"packed_attention_kernel", "turn_heads_kernel"}),
    "encoder": ({"architectures": ["MPNetModel"], "head_dim": 64}, {}, {"norm_kernel"}),
    "latent_mixture": (models.LATENT_MIXTURE, {}, models.LATENT_MIXTURE_KERNELS),
    "gemma4": (models.GEMMA4, {}, {"add_branches_kernel", "multiply_kernel", "soft_cap_kernel"}),
    "delta": (
        models.DELTA,
        {},
        {f"{name}_kernel" for name in ("delta_mixing", *models.RECURRENT_KERNELS)},
    ),
    "mamba": (models.MAMBA, {}, {"ssd_mixing_kernel", "block_scan_kernel", "token_scan_kernel"}),
    "adapters": (LARGE, ADAPTERS, {"vector_down_kernel", "down_kernel", "up_kernel"}),
    "deterministic": (LARGE, {"enable_deterministic_inference": True}, {"attention_kernel"}),
    "fp8": (
        LARGE,
        {"quantization": "fp8", "kv_cache_dtype": "fp8_e5m2"},
        {"quantized_vector_kernel"},
    ),
    "int8": (LARGE, {"quantization": "w8a8_int8"}, {"inputs_kernel"}),
    "int4": (
        LARGE,
        {"torchao_config": "int4wo-128"},
        {"strip_product_kernel", "tiled_product_kernel", "widen_kernel"},
    ),
    "int8wo": (LARGE, {"torchao_config": "int8wo"}, {"strip_product_kernel"}),
    "nvfp4": (LARGE | NVFP4, {}, {"strip_product_kernel"}),
    "mxfp4": (
        models.GPT_OSS,
        {},
        {"planar_product_kernel", "fp4_pair_kernel", "grouped_fp4_kernel"},
    ),
}


@pytest.mark.long
def test_the_cases_name_every_kernel():
    paths = (Path(__file__).parents[2] / "src/sapwood/kernels/cuda").rglob("*.py")
    defined = {
        x for path in paths for x in re.findall(r"^def (\w+_kernel)\(", path.read_text(), re.M)
    }
    assert defined == BLOCKS_KERNELS.union(*(kernels for _, _, kernels in CASES.values()))


@pytest.mark.long
@pytest.mark.parametrize("capability", SHARED_KIB)
@pytest.mark.parametrize("case", CASES)
def test_each_compiles_and_fits(case, capability, tmp_path):
    (model, settings, kernels), shared_kib = CASES[case], SHARED_KIB[capability]
    names, shared_bytes, _ = compile_all(
        capability, shared_kib, [model], tmp_path, chunked_prefill_size=4096, **settings
    )
    assert {x for x in kernels if capability in CARDS_OF.get(x, SHARED_KIB)} <= set(names)
    assert not [x for x in zip(names, shared_bytes, strict=True) if x[1] > shared_kib * 1024]


@pytest.mark.long
@pytest.mark.parametrize("capability", SHARED_KIB)
def test_so_do_those_of_gguf(capability):
    card = str(capability), str(SHARED_KIB[capability])
    names = subprocess.check_output(
        [sys.executable, "-m", "tests.kernels.compile_blocks", *card],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=Path(__file__).parents[2],
        text=True,
    )
    assert set(names.split()) >= BLOCKS_KERNELS
