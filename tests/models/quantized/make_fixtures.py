"""Has each format's own library write a one-layer random Llama, into fixtures/.

    pip install --no-deps --no-build-isolation --target LIBS \\
        autoawq==0.2.9 auto-gptq==0.7.1 compressed-tensors==0.21.0 loguru psutil
    PYTHONPATH=LIBS python tests/models/quantized/make_fixtures.py    # needs accelerate too

Beside each checkpoint lie the logits that transformers computes, in float32, from the weights as
that library reads them back. Nothing of Sapwood's is used.
"""

import sys
from copy import deepcopy
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from safetensors.torch import save_file
from transformers import FineGrainedFP8Config, GPTQConfig, LlamaConfig, LlamaForCausalLM
from transformers.integrations.finegrained_fp8 import Fp8Quantize

FIXTURES = Path(__file__).parent / "fixtures"
TOKEN_IDS = torch.arange(12) * 7 % 32


def random_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": 32}
    model = LlamaForCausalLM(LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes))
    for weight in model.parameters():
        if weight.ndim == 2:  # of varied sizes, so that no scale would do for another
            weight.normal_(0, weight.shape[1] ** -0.5).mul_(torch.rand(len(weight), 1) + 0.5)
        weight.copy_(weight.half())
    return model


def projections(model, skipped=()):
    names = (name for name, _ in model.named_modules() if name.endswith("_proj"))
    return {name: model.get_submodule(name) for name in names if not name.endswith(skipped)}


def save(name, model, config, tensors, read_back):
    """`tensors` take the place of those projections' weights, which they stand for `read_back`."""
    folder, replaced = FIXTURES / name, {f"{module}.weight" for module in read_back}
    kept = {key: x.half() for key, x in model.state_dict().items() if key not in replaced}
    model.config.quantization_config = config
    model.config.architectures, model.config.dtype = ["LlamaForCausalLM"], "float16"
    model.config.save_pretrained(folder)
    tensors = {key: x.contiguous() for key, x in tensors.items()}
    save_file(kept | tensors, folder / "model.safetensors", {"format": "pt"})
    for module, weight in read_back.items():
        model.get_submodule(module).weight.copy_(weight)
    logits = model(TOKEN_IDS[None]).logits[0]
    save_file({"token_ids": TOKEN_IDS, "logits": logits}, folder / "expected.safetensors")


def named(module, tensors):
    return {f"{module}.{suffix}": x for suffix, x in tensors.items()}


def skip_imports_of(*packages):
    """Their `__init__` imports names that transformers no longer has."""
    for package in packages:
        sys.modules[package] = module_from_spec(find_spec(package))


def awq():
    skip_imports_of("awq", "awq.modules.linear", "awq.models")
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    model, tensors, read_back = random_model(), {}, {}
    for name, linear in projections(model, skipped="o_proj").items():
        low, high = linear.weight.unflatten(1, (-1, 32)).aminmax(dim=-1)
        scales = ((high - low) / 14).half().float()  # its packing does not clamp
        zeros = (-low / scales).ceil()
        packed = WQLinear_GEMM.from_linear(linear, 4, 32, scales=scales.T, zeros=zeros.T)
        tensors |= named(name, packed.state_dict())
        read_back[name] = dequantize_gemm(packed.qweight, packed.qzeros, scales.T, 4, 32).T
    config = AwqConfig(q_group_size=32, modules_to_not_convert=["o_proj"]).to_transformers_dict()
    save("awq", model, config, tensors, read_back)


def gptq(fixture, bits, group_size, desc_act, sym):
    skip_imports_of("auto_gptq")
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
    from auto_gptq.quantization import GPTQ

    model, tensors, read_back = random_model(), {}, {}
    samples = {width: torch.randn(256, width) * (torch.rand(width) + 0.5) for width in (64, 128)}
    for name, linear in projections(model).items():
        outputs, inputs = linear.weight.shape
        solver = GPTQ(linear)
        solver.quantizer.configure(bits, perchannel=True, sym=sym)
        solver.add_batch(samples[inputs], None)
        with patch("torch.cuda.synchronize"):
            found = solver.fasterquant(group_size=group_size, actorder=desc_act)
        packed = QuantLinear(bits, group_size, inputs, outputs, bias=True)  # as its models have it
        packed.pack(linear.half(), *found)
        tensors |= named(name, packed.state_dict())
        read_back[name] = packed.float()(torch.eye(inputs)).T
    config = GPTQConfig(bits, group_size=group_size, desc_act=desc_act, sym=sym).to_dict()
    save(fixture, model.float(), config, tensors, read_back)


def fp8_blocks():
    model, tensors, read_back = random_model(), {}, {}
    skipped = ["lm_head", "model.layers.0.self_attn.k_proj"]
    config = FineGrainedFP8Config(weight_block_size=(16, 32), modules_to_not_convert=skipped)
    quantize = Fp8Quantize(SimpleNamespace(quantization_config=config))
    for name, linear in projections(model, skipped="k_proj").items():
        own = quantize.convert({f"{name}.weight": [linear.weight]})
        scales = own[f"{name}.weight_scale_inv"].kron(torch.ones(16, 32))
        read_back[name] = own[f"{name}.weight"].float() * scales
        tensors |= own
    save("fp8-blocks", model, config.to_dict(), tensors, read_back)


def compressed_tensors(fixture, *groups):
    """Each group is a preset's name, its targets, and changes to how it keeps weights."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as q
    from compressed_tensors.quantization.utils import calculate_qparams

    model, schemes = random_model(), {}
    for preset, targets, changes in groups:
        scheme = schemes[f"group_{len(schemes)}"] = q.preset_name_to_scheme(preset, targets)
        scheme.weights = scheme.weights.model_copy(update=changes)
    quantized, config = (
        deepcopy(model),
        q.QuantizationConfig(config_groups=schemes, ignore=["lm_head"]),
    )
    q.apply_quantization_config(quantized, config)
    for linear in projections(quantized).values():
        shape = rows, columns = (*linear.weight_scale.shape, 1)[:2]
        blocks = linear.weight.view(rows, len(linear.weight) // rows, columns, -1)
        ranges = blocks.amin((1, 3)), blocks.amax((1, 3))
        scales, zeros = calculate_qparams(*ranges, linear.quantization_scheme.weights)
        linear.weight_scale.view(shape).copy_(scales.half())
        if hasattr(linear, "weight_zero_point"):
            linear.weight_zero_point.view(shape).copy_(zeros)
        if hasattr(linear, "input_scale"):
            linear.input_scale.fill_(0.02)
    compressor = ModelCompressor.from_pretrained_model(quantized)
    compressor.compress_model(quantized)
    tensors = {key: x.clone() for key, x in quantized.state_dict().items() if "_proj." in key}
    reader = deepcopy(compressor)
    reader.decompress_model(quantized)
    read_back = {name: linear.weight for name, linear in projections(quantized).items()}
    save(fixture, model, {}, tensors, read_back)
    compressor.update_config(FIXTURES / fixture)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    awq()
    gptq("gptq-4-ordered", bits=4, group_size=32, desc_act=True, sym=False)
    gptq("gptq-8", bits=8, group_size=-1, desc_act=False, sym=True)
    fp8_blocks()
    compressed_tensors(
        "compressed-packed",
        ("W4A16", ["Linear"], {"group_size": 32}),
        ("W4A16_ASYM", ["re:.*(gate|up)_proj"], {"group_size": 32}),
        (
            "W8A16",
            ["model.layers.0.mlp.down_proj"],
            {"symmetric": False, "group_size": 64, "strategy": "group"},
        ),
    )
    compressed_tensors("compressed-w8a8", ("W8A8", ["Linear"], {}))
    compressed_tensors(
        "compressed-fp8",
        ("FP8", ["re:.*self_attn.*_proj"], {}),
        ("FP8_DYNAMIC", ["re:.*(gate|up)_proj"], {}),
        ("FP8_BLOCK", ["re:.*down_proj"], {"block_structure": [32, 64]}),
    )
