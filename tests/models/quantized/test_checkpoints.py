"""Checkpoints that come quantised. make_fixtures.py says how the formats' libraries wrote them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from sapwood.kernels.cpu.extension import is_built
from sapwood.kernels.interface import Quantized
from sapwood.kernels.reference import ops as reference
from sapwood.kernels.reference.rounding import dequantize
from sapwood.models.config import read_config
from sapwood.models.linear import Part
from sapwood.models.loader import load_model, read_checkpoint
from sapwood.models.quantized.config import describe
from sapwood.models.quantized.scheme import FP8, INT4, INT8, Scheme
from sapwood.models.quantizer import choose_quantizer
from sapwood.models.shard import Shard
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings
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
)

FIXTURES = Path(__file__).parent / "fixtures"
# How the fused q, k and v, then o, the fused gate and up, and down are held.
KINDS = {
    "awq": [INT4, None, INT4, INT4],
    "gptq-4-ordered": [INT4] * 4,
    "gptq-8": [INT8] * 4,
    "fp8-blocks": [None, FP8, FP8, FP8],  # only k_proj is on its skip list
    "compressed-packed": [INT4, INT4, INT4, INT8],
    "compressed-w8a8": [INT8] * 4,
    "compressed-fp8": [FP8] * 4,
}
DOWN = "model.layers.0.mlp.down_proj"


@pytest.fixture
def exact_inputs(monkeypatch):
    """The expected logits were computed without rounding activations."""
    monkeypatch.setattr(reference, "round_inputs", lambda x, _: x)


def expected_of(name):
    tensors = load_file(FIXTURES / name / "expected.safetensors")
    return tensors["token_ids"].tolist(), tensors["logits"]


def projections(model):
    return [linear for linear in model.weights.linears if linear.kind == "projection"]


def kinds_of(model):
    matrices = (linear.matrix for linear in projections(model))
    return [x.values.dtype if isinstance(x, Quantized) else None for x in matrices]


def changed(name, folder, **changes):
    shutil.copytree(FIXTURES / name, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config=config | changes)
    return folder


@pytest.mark.parametrize("name", KINDS)
def test_logits_are_those_of_the_weights_as_their_library_reads_them(name, exact_inputs):
    model, (ids, logits) = load(FIXTURES / name), expected_of(name)
    assert kinds_of(model) == KINDS[name]
    down = projections(model)[-1].matrix
    assert down.rounds_inputs == ("fp8" in name or "w8a8" in name)
    assert (down.order is not None) == ("ordered" in name)
    assert_same_logits(our_logits(model, ids), logits)


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize(
    "device",
    [
        pytest.param("cpu", marks=pytest.mark.skipif(not is_built(), reason="needs the kernels")),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ],
)
def test_a_worker_serves_each(name, device):
    from sapwood.protocol.request import LogprobOptions
    from sapwood.worker.startup.build import start_worker
    from tests.worker.test_loop import joined, make_request, run

    ids, logits = expected_of(name)
    worker, _ = start_worker(ModelSettings(FIXTURES / name, device=device, max_total_tokens=256))
    (events,) = run(worker, [make_request(0, ids, 2, logprobs=LogprobOptions(prompt_start=0))])
    got = torch.tensor([entry.logprob for entry in joined(events, "prompt_logprobs")])
    expected = logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    # Rounding activations as the reference does costs up to 0.02 in int8, and 0.05 in fp8, which
    # only a GPU uses.
    assert (got - expected).abs().mean() < (0.04 if device == "cpu" else 0.1)


@pytest.mark.parametrize("name", KINDS)
def test_random_weights_follow_the_config_and_its_skip_list(name):
    assert kinds_of(load(FIXTURES / name, load_format="dummy")) == KINDS[name]


@pytest.mark.parametrize("name", KINDS)
def test_each_rank_holds_its_piece_of_the_same_numbers(name):
    settings = ModelSettings(FIXTURES / name)
    config, whole = read_config(settings), {}
    for linear in projections(load(FIXTURES / name)):
        pieces = dequantize(linear.matrix).split([len(part.rows) for part in linear.parts])
        whole.update(zip((part.name for part in linear.parts), pieces, strict=True))
    for rank in range(2):
        model = load_model(
            config, settings, reference.ReferenceOps(), CPU, torch.float32, Shard(rank, 2)
        )
        # Groups formed in another order lie across the ranks.
        assert kinds_of(model) == ([INT4, None] * 2 if "ordered" in name else KINDS[name])
        for linear in projections(model):
            expected = torch.cat([part.take(whole[part.name]) for part in linear.parts])
            assert torch.equal(dequantize(linear.matrix), expected)


def test_a_cut_through_a_group_makes_smaller_groups_if_the_kernels_take_them():
    settings = ModelSettings(FIXTURES / "compressed-packed")
    config = read_config(settings)
    quantizer = choose_quantizer(config, settings, CPU, torch.float32)
    down = read_checkpoint(config, settings, quantizer)[1][f"{DOWN}.weight"]
    part = Part("", (64, 128), range(8, 40), range(32, 128))
    piece = down.take(part, torch.float32)
    assert piece.group_size == 32 and torch.equal(dequantize(piece), down.decode(part))
    assert down.take(part._replace(columns=range(48, 96)), torch.float32) is None


def test_fp8_by_tensor_and_by_channel_under_its_own_method(tmp_path, exact_inputs):
    folder = changed("compressed-fp8", tmp_path)
    edit_json(
        folder / "config.json",
        quantization_config={"quant_method": "fp8", "activation_scheme": "static"},
    )
    tensors, (ids, logits) = stored(folder), expected_of("compressed-fp8")
    blocks = tensors.pop(f"{DOWN}.weight_scale").kron(torch.ones(32, 64))
    tensors[f"{DOWN}.weight"] = tensors[f"{DOWN}.weight"].float() * blocks
    tensors["model.layers.0.self_attn.q_proj.weight_scale"].squeeze_()
    store(folder, tensors | {"model.layers.0.self_attn.k_scale": torch.tensor(0.1)})
    model = load(folder, quantization="fp8")
    assert kinds_of(model) == [FP8, FP8, FP8, None]
    assert_same_logits(our_logits(model, ids), logits)


def test_gptqs_second_version_stores_true_zero_points(tmp_path):
    folder = changed("gptq-4-ordered", tmp_path, checkpoint_format="gptq_v2")
    tensors, (ids, logits) = stored(folder), expected_of("gptq-4-ordered")
    store(folder, {key: x + 0x11111111 if "qzeros" in key else x for key, x in tensors.items()})
    assert_same_logits(our_logits(load(folder), ids), logits)


@pytest.mark.parametrize(
    ("name", "packing", "zeros_change"),
    [
        ("gptq-4-ordered", "auto_round:auto_gptq", 0),
        ("gptq-4-ordered", "auto_round", 0x11111111),
        ("awq", "auto_round:auto_awq", 0),
    ],
)
def test_auto_round_stores_matrices_as_gptq_or_awq_does(tmp_path, name, packing, zeros_change):
    folder = changed(name, tmp_path, quant_method="auto-round", packing_format=packing)
    tensors, (ids, logits) = stored(folder), expected_of(name)
    store(folder, {key: x + zeros_change if "qzeros" in key else x for key, x in tensors.items()})
    assert_same_logits(our_logits(load(folder), ids), logits)


def test_auto_rounds_rules_for_single_modules():
    extra = {DOWN: {"bits": 8}, r".*self_attn\.[qk]_proj": {"bits": 16, "data_type": "fp"}}
    description = describe({"quant_method": "auto-round", "group_size": 64, "extra_config": extra})
    assert description.scheme_of(DOWN) == Scheme(INT8, 64, has_zeros=True)
    assert description.scheme_of("model.layers.1.mlp.down_proj").values == INT4
    skipped = [x for x in "qkv" if description.skips(f"model.layers.0.self_attn.{x}_proj")]
    assert skipped == ["q", "k"] and description.skips("lm_head")


LATENT = {
    "kv_lora_rank": 32,
    "q_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "head_dim": 8,
    "v_head_dim": 16,
    "num_key_value_heads": 4,
}
EXPERTS = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 40,
}


@pytest.mark.parametrize(
    ("family", "config"), [("phi3", {"pad_token_id": 0}), ("deepseek_v3", LATENT | EXPERTS)]
)
def test_blocks_under_fused_names_experts_and_latents(tmp_path, family, config, exact_inputs):
    """The blocks divide neither these matrices nor the places where they are cut."""
    folder, ids = tiny_checkpoint(tmp_path, family, **config), random_ids(12)
    plain, encoded = stored(folder), stored(folder)
    for name, weight in plain.items():
        if weight.ndim == 2 and "_proj" in name:
            rows, columns = weight.shape
            scales = (torch.rand(-(-rows // 24), -(-columns // 32)) + 1) / 200
            spread = scales.kron(torch.ones(24, 32))[:rows, :columns]
            encoded[name], encoded[f"{name}_scale_inv"] = (weight / spread).to(FP8), scales
            plain[name] = encoded[name].float() * spread
    store(folder, plain)
    expected = our_logits(load(folder), ids)
    store(folder, encoded)
    method = {"quant_method": "fp8", "weight_block_size": [24, 32]}
    edit_json(folder / "config.json", quantization_config=method)
    model = load(folder)
    kinds = {
        linear.kind for linear in model.weights.linears if isinstance(linear.matrix, Quantized)
    }
    assert kinds == ({"projection"} if family == "phi3" else {"projection", "experts"})
    assert_same_logits(our_logits(model, ids), expected)


@pytest.mark.parametrize(
    ("pattern", "skipped", "kept"),
    [
        ("mlp.gate", "model.layers.1.mlp.gate", "model.layers.1.mlp.gate_proj"),
        ("model.layers.1", "model.layers.1.mlp.up_proj", "model.layers.10.mlp.up_proj"),
        (
            "layers.0.self_attn.qkv_proj",
            "model.layers.0.self_attn.v_proj",
            "model.layers.0.self_attn.o_proj",
        ),
        ("model.layers.*.self_attn", "model.layers.3.self_attn.q_proj", DOWN),
        (r"re:.*\.gate_up_proj$", "model.layers.0.mlp.up_proj", "model.layers.0.mlp.down_proj"),
    ],
)
def test_a_skip_list_goes_by_whole_dotted_names(pattern, skipped, kept):
    description = describe({"quant_method": "fp8", "ignored_layers": [pattern]})
    assert description.skips(skipped) and not description.skips(kept)


def test_gptqs_rules_for_single_modules():
    dynamic = {r"-:.*\.0\..*": {}, r"+:.*down_proj": {"bits": 8}}
    description = describe(
        {"quant_method": "gptq", "bits": 4, "group_size": 64, "dynamic": dynamic}
    )
    assert description.skips(DOWN) and not description.skips("model.layers.1.mlp.down_proj")
    assert description.scheme_of(DOWN) == Scheme(INT8, 64, has_zeros=True)
    assert description.scheme_of("model.layers.1.mlp.up_proj").values == INT4


def configured(folder, quantization_config, **config):
    tiny_checkpoint(folder, **config)
    edit_json(folder / "config.json", quantization_config=quantization_config)
    return folder


@pytest.mark.parametrize(
    ("key", "flag", "kind"),
    [
        ("ignored_layers", {"quantization": "fp8"}, FP8),
        ("ignore", {"quantization": "w8a8_int8"}, INT8),
        ("modules_to_not_convert", {"torchao_config": "int4wo-32"}, INT4),
    ],
)
def test_any_flag_rounds_a_plain_checkpoint_around_a_skip_list(tmp_path, key, flag, kind, caplog):
    entries = ["layers.0.self_attn.k_proj", "layers.1.mlp", "layer.0"]
    model = load(configured(tmp_path, {key: entries}), **flag)
    assert kinds_of(model) == [None, *[kind] * 5, None, None]
    assert isinstance(model.head.matrix, Quantized)
    assert [each for each in entries if repr(each) in caplog.text] == ["layer.0"]


@pytest.mark.parametrize("tied", [False, True])
def test_a_listed_head_stays_plain(tmp_path, tied, caplog):
    folder = configured(tmp_path, {"ignore": ["lm_head"]}, tie_word_embeddings=tied)
    assert isinstance(load(folder, quantization="fp8").head.matrix, torch.Tensor)
    assert "skip list" not in caplog.text


@pytest.mark.parametrize("name", KINDS)
def test_transformers_judges_every_format_without_its_package(name):
    from sapwood.models.fallback.reference import Reference

    token_ids, logits = expected_of(name)
    tops = [[(row.max().item(), row.argmax().item())] for row in logits[:-1].log_softmax(1)]
    errors, _ = Reference(ModelSettings(FIXTURES / name)).compare(token_ids, tops, "float32", "cpu")
    assert errors.max() < 0.01


def test_transformers_judges_a_checkpoint_with_a_skip_list_as_plain(tmp_path):
    from sapwood.models.fallback.reference import Reference

    folder, token_ids = configured(tmp_path, {"ignore": ["layers.0"]}), random_ids(9)
    plain = load(tiny_checkpoint(tmp_path / "plain"))
    logprobs = our_logits(plain, token_ids[:-1]).log_softmax(1)
    tops = [[(row[id].item(), id) for id in row.topk(3).indices.tolist()] for row in logprobs]
    errors, is_same = Reference(ModelSettings(folder)).compare(token_ids, tops, "float32", "cpu")
    assert errors.shape == (8, 3) and errors.max() < 1e-4 and is_same.all()


def test_every_format_reads_every_name_for_a_skip_list():
    assert describe({"quant_method": "fp8", "ignore": ["mlp"]}).skips(DOWN)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"ignore": ["layers.0"]}, "only a skip list, and no flag"),
        ({"quant_method": "fp8", "ignore": ["layers.0"]}, "says fp8, but no matrix is stored"),
        ({"quant_algo": "FP8"}, "says modelopt, but no matrix is stored"),
    ],
)
def test_a_config_that_would_quantise_nothing_is_refused(tmp_path, config, message):
    with pytest.raises(StartupError, match=message):
        load(configured(tmp_path, config))


def test_packed_tensors_without_a_config_are_recognised(tmp_path):
    edit_json(changed("gptq-8", tmp_path) / "config.json", quantization_config=None)
    with pytest.raises(StartupError, match=r"qweight.* GPTQ .* copy quantize_config\.json"):
        load(tmp_path)


@pytest.mark.parametrize("name", ["awq", "gptq-4-ordered", "compressed-fp8"])
def test_a_plain_replacement_is_rounded_into_the_kind_that_is_held(name):
    settings = ModelSettings(FIXTURES / name)
    quantizer = choose_quantizer(read_config(settings), settings, CPU, torch.float32)
    down, new = projections(load(FIXTURES / name))[-1], torch.randn(64, 128)
    down.ops.overwrite(down.matrix, quantizer.quantize(down, [new], lambda: new))
    assert (dequantize(down.matrix) - new).norm() < 0.1 * new.norm()


def one_group(**fields):
    return {"config_groups": {"all": {"targets": ["Linear"], "weights": {}} | fields}}


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes'.* not supported"),
        ("awq", {"quant_method": ["awq"]}, r"quant_method \['awq'\]"),
        ("awq", {"version": "gemv"}, "version 'gemv'"),
        ("awq", {"group_size": 16}, "a group of 16"),
        ("awq", {"group_size": 64}, r"\.scales is torch.float16 \[.*calls for floats"),
        ("awq", {"modules_to_not_convert": ["re:("]}, r"holds 're:\('"),
        ("gptq-8", {"bits": 3}, "3 bits"),
        ("gptq-8", {"bits": 4}, r"\.qzeros is torch.int32"),
        ("gptq-8", {"bits": "8"}, r"\$\.bits"),
        ("gptq-8", {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        ("gptq-8", {"quant_method": "auto-round", "packing_format": "mlx"}, "packing_format 'mlx'"),
        ("gptq-8", {"quant_method": "auto-round", "data_type": "mx_fp"}, "data_type 'mx_fp'"),
        ("gptq-8", {"quant_method": "auto-round", "act_bits": 4}, "act_bits 4"),
        ("gptq-8", {"quant_method": "auto-round", "rotation_config": {"a": 1}}, "rotation_config"),
        ("fp8-blocks", {"fmt": "e5m2"}, "'e5m2'"),
        ("fp8-blocks", {"weight_block_size": [128, 128]}, r"\.weight_scale_inv is"),
        ("fp8-blocks", {"quant_method": "awq"}, "which its config has no use for"),
        ("compressed-w8a8", one_group(format="mxfp8-quantized"), "'mxfp8-quantized'"),
        ("compressed-w8a8", one_group(weights={"num_bits": 2}), "the type int2"),
        ("compressed-w8a8", one_group(weights={"num_bits": 4}, input_activations={}), "W4A8"),
        ("compressed-w8a8", one_group(weights={"symmetric": False}), "lacks .*weight_zero_point"),
        ("compressed-w8a8", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        ("compressed-w8a8", {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("compressed-w8a8", {"config_groups": {}}, "does not say how"),
    ],
)
def test_any_other_scheme_is_refused_by_name(tmp_path, name, changes, message):
    with pytest.raises(StartupError, match=message):
        load(changed(name, tmp_path, **changes))


@pytest.mark.parametrize(
    ("suffix", "message"), [("g_idx", "groups of one size"), ("bias", "has no use for")]
)
def test_a_tensor_that_would_be_misread_is_refused(tmp_path, suffix, message):
    tensors = stored(changed("gptq-4-ordered", tmp_path))
    tensors[f"{DOWN}.{suffix}"][0] = 9
    store(tmp_path, tensors)
    with pytest.raises(StartupError, match=message):
        load(tmp_path)


def test_a_flag_must_agree_with_the_checkpoint(tmp_path):
    agreeing = {"awq": "awq_marlin", "compressed-fp8": "fp8", "compressed-w8a8": "w8a8_int8"}
    for name, flag in agreeing.items():
        assert kinds_of(load(FIXTURES / name, quantization=flag)) == KINDS[name]
    for flag in {"quantization": "gptq"}, {"quantization": "fp8"}, {"torchao_config": "int8wo"}:
        with pytest.raises(StartupError, match=r"quantised already \(awq\)"):
            load(FIXTURES / "awq", **flag)
    with pytest.raises(StartupError, match=r"--quantization awq .* not quantised"):
        load(tiny_checkpoint(tmp_path), quantization="awq")
