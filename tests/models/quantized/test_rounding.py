"""Quantising at load, with torchao as the oracle of its arithmetic."""

import pytest
import torch

from sapwood.kernels.interface import Quantized
from sapwood.kernels.reference.rounding import dequantize
from sapwood.models.config import read_config
from sapwood.models.quantized import scheme as schemes
from sapwood.models.quantized.scheme import FP8, INT4, INT8, Scheme, round_matrix
from sapwood.models.sizes import weight_bytes
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings
from tests.checkpoints import tiny_checkpoint
from tests.models.driving import assert_same_logits, load, our_logits, random_ids, their_model


def torchao_config(name):
    ao = pytest.importorskip("torchao.quantization")
    if name.startswith("int4wo"):  # its own int4 needs a GPU
        groups = ao.PerGroup(int(name.removeprefix("int4wo-")))
        return ao.IntxWeightOnlyConfig(torch.int4, groups, ao.MappingType.ASYMMETRIC)
    return {
        "int8wo": ao.Int8WeightOnlyConfig,
        "int8dq": ao.Int8DynamicActivationInt8WeightConfig,
        "fp8wo": ao.Float8WeightOnlyConfig,
    }[name]()


def by_torchao(weight, name):
    config, linear = torchao_config(name), torch.nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.data = weight.detach().clone()
    pytest.importorskip("torchao").quantize_(linear, config)
    return linear.weight.dequantize()


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize("name", ["int8wo", "int8dq", "fp8wo", "int4wo-32", "int4wo-256"])
def test_weights_are_rounded_exactly_as_torchao_rounds_them(name, monkeypatch):
    monkeypatch.setattr(schemes, "_CPU_SLICE", 3 * 512)
    weight = torch.randn(10, 512, generator=torch.manual_seed(0)) * torch.logspace(-2, 1, 512)
    weight[1], weight[2] = weight[1].abs(), -weight[2].abs()
    original, ours = weight.clone(), round_matrix(weight, Scheme.named(name))
    assert torch.equal(dequantize(ours), by_torchao(weight, name)) and torch.equal(weight, original)


@pytest.mark.parametrize("name", ["int8wo", "fp8wo", "int4wo-64"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_stack_with_a_short_group_and_a_row_of_zeros(name, dtype):
    weight = torch.randn(3, 5, 70, generator=torch.manual_seed(0)).to(dtype)
    weight[..., 64:] /= 100
    weight[1, 2] = 0
    ours = round_matrix(weight, Scheme.named(name))
    steps = ours.scales[..., torch.arange(70) // ours.group_width].float()
    # Half a step, and what clamping adds to it at an end. An fp8's widest step is 32.
    limit = steps * (16 if name == "fp8wo" else 0.57)
    assert ((dequantize(ours, torch.float32) - weight).abs() <= limit).all()
    assert not dequantize(ours)[1, 2].any()
    if name == "int4wo-64":
        assert (ours.scales[0, :, 1] < ours.scales[0, :, 0] / 30).all()


@pytest.mark.parametrize("name", ["int8wo", "fp8wo", "int4wo-32"])
def test_a_model_equals_transformers_under_torchao(llama, name):
    theirs, ids = their_model(llama).requires_grad_(False), random_ids(20)
    for module, linear in theirs.named_modules():
        if isinstance(linear, torch.nn.Linear):
            own = "int8wo" if (module, name) == ("lm_head", "int4wo-32") else name
            linear.weight.copy_(by_torchao(linear.weight, own))
    ours = our_logits(load(llama, torchao_config=name), ids)
    assert_same_logits(ours, theirs(torch.tensor([ids])).logits[0])


@pytest.mark.parametrize(
    ("family", "config", "flag", "expected"),
    [
        ("llama", {}, {"quantization": "fp8"}, {"projection": FP8, "head": FP8}),
        (
            "llama",
            {"tie_word_embeddings": True},
            {"torchao_config": "int4wo-32", "load_format": "dummy"},
            {"projection": INT4, "embedding": INT8},
        ),
        (
            "mixtral",
            {"num_local_experts": 3},
            {"quantization": "w8a8_int8"},
            {"projection": INT8, "experts": INT8, "head": INT8},
        ),
    ],
)
def test_what_is_quantised_and_the_memory_set_aside_for_it(
    tmp_path, family, config, flag, expected
):
    weights = load(tiny_checkpoint(tmp_path, family, **config), torch.bfloat16, **flag).weights
    num_bytes = 0  # of matrices, which are all that is counted
    for linear in weights.linears:
        matrix = linear.matrix
        if not isinstance(matrix, Quantized):
            assert linear.kind not in expected
            num_bytes += matrix.nbytes
            continue
        assert matrix.values.dtype == expected[linear.kind]
        assert matrix.rounds_inputs == ("quantization" in flag)
        num_bytes += matrix.values.numel() * Scheme.of(matrix).bits // 8 + 4 * matrix.scales.numel()
    settings = ModelSettings(tmp_path, **flag)
    estimate = weight_bytes(read_config(settings), settings, torch.bfloat16)
    assert estimate == num_bytes


def test_a_model_on_transformers_code_is_rounded_but_cannot_come_quantised(llama):
    ids, settings = random_ids(20), {"torchao_config": "int4wo-32"}
    foreign = load(llama, model_impl="transformers", **settings)
    assert_same_logits(our_logits(foreign, ids), our_logits(load(llama, **settings), ids))
    override = {"quantization_config": {"quant_method": "fp8"}}
    with pytest.raises(StartupError, match="a quantised checkpoint is not supported"):
        load(llama, model_impl="transformers", json_model_override_args=override)
