"""Tiny checkpoints in the layouts in which each family's fp8 is published."""

import re
import shutil

import pytest
import torch.nn.functional as F

from sapwood.kernels.interface import Quantized
from sapwood.kernels.reference import ops as reference
from sapwood.models.fallback.reference import Reference
from sapwood.models.families.foreign import widening
from sapwood.models.loader import by_expert
from sapwood.models.quantized.scheme import FP8
from sapwood.protocol.settings import ModelSettings
from tests.models.driving import (
    assert_same_logits,
    edit_json,
    load,
    our_logits,
    random_ids,
    store,
    stored,
)
from tests.models.variants import VARIANTS
from tests.ranks.test_shards import sharded_logits
from tests.vision import oracles

_NUMBERS = {"num_bits": 8, "type": "float"}
_BY_ROW = {"targets": ["Linear"], "weights": _NUMBERS | {"strategy": "channel"}}
# A config, its key for what stays plain, the scales' suffix, and the rows and columns of a scale.
BLOCKS = (
    {"quant_method": "fp8", "weight_block_size": [32, 32]},
    *("modules_to_not_convert", "_scale_inv", (32, 32)),
)
ROWS = (
    {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": _BY_ROW | {"input_activations": _NUMBERS}},
    },
    *("ignore", "_scale", (1, None)),
)
WHOLE = (
    {"quant_method": "modelopt", "quant_algo": "FP8"},
    *("exclude_modules", "_scale", (None, None)),
)
_NEVER = r"embed|lm_head|conv1d|\.gate\.|shared_expert_gate|router|in_proj_(a|b|ba)\."
# With the matrices that stay plain besides.
PUBLISHED = {
    "qwen3_5": (BLOCKS, r"layers\.2\.linear_attn"),
    "qwen3_5_moe": (BLOCKS, r"layers\.1\.mlp\.shared_expert\."),
    "qwen3_next": (BLOCKS, _NEVER),
    "minimax_m2": (BLOCKS, _NEVER),
    "glm4_moe": (ROWS, _NEVER),
    "granitemoehybrid": (ROWS, r"layers\.0\.shared_mlp"),
    "nemotron_h with experts": (WHOLE, r"layers\.[02]\.mixer"),
}


def rounded(x, block):
    """A matrix or a stack -> its values, their scales, and the plain one that they stand for."""
    (outputs, inputs), (rows, columns) = x.shape[-2:], block
    rows, columns = rows or outputs, columns or inputs
    sizes = F.max_pool2d(x.abs().view(-1, outputs, inputs), (rows, columns), ceil_mode=True)
    scales = sizes.view(*x.shape[:-2], *sizes.shape[1:]) / 448
    each = scales.repeat_interleave(rows, -2).repeat_interleave(columns, -1)
    values = (x / (each := each[..., :outputs, :inputs])).to(FP8)
    return values, scales if any(block) else scales.squeeze(), values.float() * each


def publish(plain, folder, form, spared):
    """Writes the quantised checkpoint, and leaves in the plain one the values that it holds."""
    (config, key, suffix, block), tensors, encoded = form, stored(plain), {}
    matrices = [name for name, x in tensors.items() if x.ndim > 1]
    skipped = [name for name in matrices if re.search(f"{_NEVER}|{spared}", name)]
    for name in set(matrices) - set(skipped):
        encoded[name], encoded[name + suffix], tensors[name] = rounded(tensors[name], block)
    store(plain, tensors)
    store(shutil.copytree(plain, folder), tensors | encoded)
    modules = [name.removesuffix(".weight") for name in skipped]
    edit_json(folder / "config.json", quantization_config=config | {key: modules})
    return sum(x.numel() for x in encoded.values() if x.dtype is FP8)


def num_in_fp8(model):
    matrices = (linear.matrix for linear in model.weights.linears)
    return sum(x.values.numel() for x in matrices if isinstance(x, Quantized))


@pytest.mark.parametrize("name", PUBLISHED)
def test_all_that_came_in_fp8_stays_so(name, tmp_path, monkeypatch):
    monkeypatch.setattr(reference, "round_inputs", lambda x, _: x)
    (plain, _), folder, ids = VARIANTS[name](tmp_path / "plain"), tmp_path / "fp8", random_ids(12)
    count = publish(plain, folder, *PUBLISHED[name])
    model, expected = load(folder), our_logits(load(plain), ids)
    assert_same_logits(our_logits(model, ids), expected)
    assert_same_logits(sharded_logits(folder, 2, ids), expected)
    assert num_in_fp8(model) == count
    # Memory is planned as random weights are made, from the config's skip list alone.
    assert num_in_fp8(load(folder, load_format="dummy")) == count


def assert_transformers_agrees(plain, folder):
    best = our_logits(load(plain), (ids := random_ids(9))[:-1]).log_softmax(1).max(1)
    tops = [[each] for each in zip(best.values.tolist(), best.indices.tolist(), strict=True)]
    errors, _ = Reference(ModelSettings(folder)).compare(ids, tops, "float32", "cpu")
    assert errors.max() < 1e-4


@pytest.mark.parametrize("has_accelerate", [True, False])
@pytest.mark.parametrize(
    "name", [x if "glm" in x else pytest.param(x, marks=pytest.mark.long) for x in PUBLISHED]
)
def test_check_needs_no_other_package(name, has_accelerate, tmp_path, monkeypatch):
    monkeypatch.setattr(widening, "is_accelerate_available", lambda: has_accelerate)
    (plain, _), folder = VARIANTS[name](tmp_path / "plain"), tmp_path / "fp8"
    publish(plain, folder, *PUBLISHED[name])
    assert_transformers_agrees(plain, folder)


def test_check_takes_gemmas_experts_one_by_one(tmp_path):
    (plain, _), folder = VARIANTS["gemma4_moe"](tmp_path / "plain"), tmp_path / "fp8"
    cut = {k: y.clone() for name, x in stored(plain).items() for k, y in by_expert(name, x).items()}
    store(plain, cut)
    publish(plain, folder, ROWS, _NEVER)
    assert_transformers_agrees(plain, folder)


def test_check_takes_qwen3_vls_stacks(tmp_path):
    (kind, options), plain = oracles.FAMILIES["qwen3-vl-moe"], tmp_path / "plain"
    kind(plain, **options | {"moe_intermediate_size": 96})  # not square, so that its shape tells
    store(plain, {k: x.mT.contiguous() if x.ndim == 3 else x for k, x in stored(plain).items()})
    publish(plain, tmp_path / "fp8", BLOCKS, "visual")
    assert_transformers_agrees(plain, tmp_path / "fp8")
