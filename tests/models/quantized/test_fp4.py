"""Checkpoints with 4-bit floats. torchao writes the numbers, and says what they stand for."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

from sapwood.kernels.cpu.extension import is_built
from sapwood.kernels.interface import Quantized
from sapwood.kernels.reference import ops as reference
from sapwood.kernels.reference.rounding import dequantize
from sapwood.models.config import read_config
from sapwood.models.fallback.reference import Reference
from sapwood.models.quantized.scheme import FP8, MXFP4, NVFP4, Scheme, round_matrix
from sapwood.models.quantizer import choose_quantizer
from sapwood.models.sizes import weight_bytes
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings
from sapwood.worker.updates.weights import WeightUpdater
from tests.checkpoints import tiny_checkpoint
from tests.models.driving import (
    CPU,
    assert_same_logits,
    edit_json,
    load,
    our_logits,
    random_ids,
    store,
    stored,
    their_logits,
)
from tests.models.serving import logprob_errors
from tests.models.variants import VARIANTS
from tests.ranks.test_shards import sharded_logits
from tests.updates.test_refill import from_disk, send

IDS = random_ids(20)
W8A8 = Scheme(FP8, rounds_inputs=True)


def mxfp4(weight):
    """Its tensors by suffix, and the matrix that they stand for."""
    x = MXTensor.to_mx(weight.contiguous(), torch.float4_e2m1fn_x2, 32)
    tensors = {"weight_packed": x.qdata, "weight_scale": x.scale.view(*weight.shape[:-1], -1)}
    return {end: y.view(torch.uint8) for end, y in tensors.items()}, x.dequantize(torch.float32)


def modelopt_nvfp4(weight):
    scale = weight.abs().max() / (6 * 448)
    x = NVFP4Tensor.to_nvfp4(weight, per_tensor_scale=scale)
    tensors = {"weight": x.qdata.view(torch.uint8), "weight_scale": x.scale.view(len(weight), -1)}
    return tensors | {"weight_scale_2": scale, "input_scale": 1 + scale}, x.dequantize(
        torch.float32
    )


def compressed_nvfp4(weight):
    tensors, plain = modelopt_nvfp4(weight)
    return {
        "weight_packed": tensors["weight"],
        "weight_scale": tensors["weight_scale"],
        "weight_global_scale": 1 / tensors["weight_scale_2"][None],
        "input_global_scale": torch.ones(1),
    }, plain


def modelopt_fp8(weight):
    scale = weight.abs().max() / 448
    tensors = {"weight": (weight / scale).to(FP8), "weight_scale": scale, "input_scale": 1 + scale}
    return tensors, tensors["weight"].float() * scale


def encode(folder, writers):
    """Rewrites the matrices whose names hold a key. Returns the logits that they should give."""
    plain, encoded = stored(folder), stored(folder)
    for name, weight in plain.items():
        for key, write in writers.items():
            if key in name and weight.ndim == 2:
                del encoded[name]
                tensors, plain[name] = write(weight)
                encoded |= {name.removesuffix("weight") + end: x for end, x in tensors.items()}
    store(folder, plain)
    expected = our_logits(load(folder), IDS)
    store(folder, encoded)
    return expected


def schemes_of(model):
    matrices = (linear.matrix for linear in model.weights.linears)
    return [Scheme.of(x) if isinstance(x, Quantized) else None for x in matrices]


def compressed(form, group_size):
    numbers = {"num_bits": 4, "type": "float", "group_size": group_size, "strategy": "tensor_group"}
    group = {"targets": ["Linear"], "weights": numbers, "input_activations": numbers}
    config = {"quant_method": "compressed-tensors", "config_groups": {"all": group}}
    return config | {"format": f"{form}-pack-quantized", "ignore": ["lm_head", "re:.*self_attn"]}


MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head", "*attn*"]}


@pytest.mark.parametrize(
    ("write", "config", "scheme"),
    [
        (modelopt_nvfp4, MODELOPT, NVFP4),
        (modelopt_fp8, MODELOPT | {"quant_algo": "FP8"}, W8A8),
        (compressed_nvfp4, compressed("nvfp4", 16), NVFP4),
        (mxfp4, compressed("mxfp4", 32), MXFP4),
    ],
)
def test_each_format_is_read_and_kept(tmp_path, monkeypatch, write, config, scheme):
    monkeypatch.setattr(reference, "round_inputs", lambda x, _: x)
    folder = tiny_checkpoint(tmp_path, num_hidden_layers=1)
    expected = encode(folder, {"mlp": write})
    edit_json(folder / "config.json", quantization_config=config)
    for model in load(folder, load_format="dummy"), load(folder):
        assert schemes_of(model) == [None, None, None, scheme, scheme, None]
    assert_same_logits(our_logits(model, IDS), expected)
    assert_same_logits(sharded_logits(folder, 2, IDS), expected)  # between groups of 16


def test_mixed_precision_in_modelopts_own_file_under_a_checkpoints_names(tmp_path, monkeypatch):
    monkeypatch.setattr(reference, "round_inputs", lambda x, _: x)
    folder, _ = VARIANTS["mixtral"](tmp_path)
    expected = encode(
        folder, {"1.block_sparse_moe.experts": modelopt_nvfp4, "o_proj": modelopt_fp8}
    )
    tensors = stored(folder)
    layers = {
        name.removesuffix(".weight_scale"): {"quant_algo": "FP8" if "o_proj" in name else "NVFP4"}
        for name in tensors
        if name.endswith(".weight_scale")
    }
    described = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": described}))
    store(folder, tensors | {"model.layers.1.self_attn.k_proj.k_scale": torch.tensor(0.5)})
    for model in load(folder, load_format="dummy"), load(folder, quantization="modelopt"):
        assert [x for x in schemes_of(model) if x] == [W8A8, W8A8, NVFP4, NVFP4]
    assert_same_logits(our_logits(model, IDS), expected)
    assert load(folder, kv_cache_dtype="fp8_e4m3").config.cache_scales[1].keys == (0.5, 0.5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"quant_algo": "NVFP4_AWQ"}, "quant_algo 'NVFP4_AWQ'"),
        ({"group_size": 32}, "4-bit floats in groups of 32"),
        ({"quant_algo": "FP8"}, r"\.weight is torch.uint8"),
    ],
)
def test_what_would_be_misread_is_refused(tmp_path, change, message):
    encode(tiny_checkpoint(tmp_path, num_hidden_layers=1), {"mlp": modelopt_nvfp4})
    edit_json(tmp_path / "config.json", quantization_config=MODELOPT | change)
    with pytest.raises(StartupError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(("write", "scheme"), [(mxfp4, MXFP4), (modelopt_nvfp4, NVFP4)])
def test_rounding_loses_no_more_than_torchaos(write, scheme):
    weight = torch.randn(40, 96, generator=torch.Generator().manual_seed(0)) / 50
    (_, theirs), ours = write(weight), dequantize(round_matrix(weight, scheme))
    assert (ours - weight).norm() < 1.02 * (theirs - weight).norm()
    torch.testing.assert_close(dequantize(round_matrix(ours, scheme)), ours)


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    """As it is published, and with the experts that transformers reads from that."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    oracle, _ = VARIANTS["gpt_oss"](tmp_path_factory.mktemp("gpt-oss") / "plain")
    folder = shutil.copytree(oracle, oracle.with_name("mxfp4"))
    plain, encoded = stored(oracle), stored(oracle)
    for name in [name for name, x in plain.items() if x.ndim == 3]:
        blocks, scales = mxfp4(encoded.pop(name).mT)[0].values()
        blocks = blocks.unflatten(-1, (-1, 16))
        encoded |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        plain[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    store(oracle, plain)
    store(folder, encoded)
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    config = {"quant_method": "mxfp4", "modules_to_not_convert": skipped}
    edit_json(folder / "config.json", quantization_config=config)
    return folder, oracle


def test_gpt_oss_keeps_its_experts_in_4_bits_on_every_rank(gpt_oss):
    folder, oracle = gpt_oss
    for model in load(folder, load_format="dummy"), load(folder):
        assert [x for x in schemes_of(model) if x] == [MXFP4] * 4
    expected = their_logits(oracle, IDS)
    assert_same_logits(our_logits(model, IDS), expected)
    for num_ranks in 2, 4:  # which cut groups in half, and then elsewhere
        assert_same_logits(sharded_logits(folder, num_ranks, IDS), expected)


@pytest.mark.parametrize(
    "device",
    [
        pytest.param("cpu", marks=pytest.mark.skipif(not is_built(), reason="needs the kernels")),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ],
)
def test_a_worker_serves_gpt_oss(gpt_oss, device):
    """The median, since rounding may give a token another expert. Wrong maths gives about 1."""
    options = {"dtype": "bfloat16", "graphs": True} if device == "cuda" else {}
    assert logprob_errors(*gpt_oss, device=device, **options).median() < 0.06


def test_transformers_can_judge_both_kinds_of_checkpoint(gpt_oss, tmp_path):
    encode(tiny_checkpoint(tmp_path, num_hidden_layers=1), {"mlp": modelopt_nvfp4})
    edit_json(tmp_path / "config.json", quantization_config=MODELOPT)
    for folder in tmp_path, gpt_oss[0]:
        logprobs = our_logits(load(folder), IDS[:-1]).log_softmax(1)
        tops = [[(row.max().item(), row.argmax().item())] for row in logprobs]
        errors, _ = Reference(ModelSettings(folder)).compare(IDS, tops, "float32", "cpu")
        assert errors.max() < 1e-4


def test_gpt_oss_is_updated_from_disk_and_from_plain_tensors(gpt_oss):
    folder, oracle = gpt_oss
    expected = our_logits(load(folder), IDS)
    for update in from_disk, lambda updates, _: send(updates, stored(oracle)):
        model = load(folder, load_format="dummy")
        update(WeightUpdater(model, ModelSettings(folder)), folder)
        assert torch.equal(our_logits(model, IDS), expected)


def test_sizing_counts_what_a_card_holds_of_the_real_shape():
    from sapwood.kernels.cuda.fp4_packing import pack

    settings = ModelSettings(Path(__file__).parents[3] / "benchmarks/shapes/gpt-oss-20b")
    config = read_config(settings)
    scheme = choose_quantizer(config, settings, CPU, torch.bfloat16).scheme_named(
        "model.layers.0.mlp.experts.0.up_proj", "experts"
    )
    row_bytes = sum(x.nbytes for x in pack(round_matrix(torch.ones(1, 2880), scheme))[:3])
    saved = 24 * 32 * 3 * 2880 * (2 * 2880 - row_bytes)
    assert weight_bytes(config, settings, torch.bfloat16) == 2 * config.rank_parameters - saved
    assert 13e9 < 2 * config.rank_parameters - saved < 14.1e9
