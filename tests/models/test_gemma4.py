"""What is particular to Gemma 4: its published files, and the layers that only read keys."""

import json
from functools import cache

import pytest
import torch

from sapwood.models.config import read_config
from sapwood.models.loader import weight_shapes
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings
from tests.checkpoints import tiny_checkpoint
from tests.models.driving import (
    Sequences,
    assert_same_logits,
    edit_json,
    load,
    our_logits,
    random_ids,
    store,
    stored,
)
from tests.models.variants import FAMILIES, GEMMA4_EXPERTS, GEMMA4_MOE, GEMMA4_SMALL


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda name: FAMILIES[name](tmp_path_factory.mktemp("gemma4"))[0])


@pytest.mark.parametrize(
    ("name", "fields"), [("gemma4_moe", GEMMA4_MOE), ("gemma4_small", GEMMA4_SMALL)]
)
def test_the_published_form_means_the_same(name, fields, folder_of, tmp_path):
    """It states `global_head_dim`, hears, and keeps projections that no layer uses."""
    text = json.loads((folder_of(name) / "config.json").read_text()) | fields
    text.pop("per_layer_config", None)
    outer = {"architectures": ["Gemma4ForConditionalGeneration"], "text_config": text}
    (tmp_path / "config.json").write_text(json.dumps(outer))
    tensors = stored(folder_of(name))
    if name == "gemma4_small":
        for part in "k_proj", "v_proj", "k_norm":
            tensors[f"model.layers.3.self_attn.{part}.weight"] = torch.ones(3)
    tensors = {key.replace("model.", "model.language_model.", 1): x for key, x in tensors.items()}
    store(tmp_path, tensors | {"model.audio_tower.output_proj.bias": torch.ones(3)})
    token_ids = random_ids(20)
    expected = our_logits(load(folder_of(name)), token_ids)
    assert torch.equal(our_logits(load(tmp_path), token_ids), expected)


@pytest.mark.parametrize("outputs", [[19, 24], [24, 3, 3], [], [*range(1, 25)]])
def test_only_wanted_tokens_pass_the_layers_that_share_keys(outputs, folder_of, monkeypatch):
    model, chunks = load(folder_of("gemma4_small")), (random_ids(20), random_ids(5, 1))
    whole, some = Sequences(model, [21, 6]), Sequences(model, [21, 6])
    expected, num_rows = whole.step(*chunks), []
    mlp, apply = model.layers[3].mlp, model.layers[3].mlp.apply
    monkeypatch.setattr(mlp, "apply", lambda x, *rest: num_rows.append(len(x)) or apply(x, *rest))
    assert_same_logits(some.step(*chunks, outputs=outputs), expected[outputs])
    assert sum(num_rows) == (25 if len(outputs) > 12 else len(outputs))
    assert_same_logits(some.step([7], [8]), whole.step([7], [8]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"per_layer_config": {"1": {"intermediate_size": 8}}}, "intermediate_size"),
        ({"per_layer_config": {"0": {"head_dim": 8}}}, "per_layer_config"),
        ({"num_kv_shared_layers": 4}, "num_kv_shared_layers"),
        ({"num_kv_shared_layers": 5}, "num_kv_shared_layers"),
        ({"vocab_size_per_layer_input": 100}, "vocab_size_per_layer_input"),
        ({"enable_moe_block": True}, "top_k_experts"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
    ],
)
def test_what_is_not_implemented_is_refused(changes, message, folder_of):
    with pytest.raises(StartupError, match=message):
        read_config(ModelSettings(folder_of("gemma4_small"), json_model_override_args=changes))


def test_modelopts_export_is_planned_as_it_is_stored(tmp_path):
    """Only its experts have 4 bits, one by one, and its skip list has the checkpoint's names."""
    from tests.models.quantized.test_fp4 import IDS, MODELOPT, encode, modelopt_nvfp4, schemes_of

    folder = tiny_checkpoint(tmp_path, "gemma4_text", **GEMMA4_SMALL | GEMMA4_EXPERTS)
    tensors = {}
    for name, x in stored(folder).items():
        name = name.replace("model.", "model.language_model.", 1)
        start, _, stack = name.partition(".experts.")
        parts = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
        for index, expert in enumerate(x) if stack else ():
            for part, rows in zip(parts, expert.chunk(len(parts)), strict=True):
                tensors[f"{start}.experts.{index}.{part}.weight"] = rows.clone()
        tensors |= {} if stack else {name: x}
    store(folder, tensors)
    expected = encode(folder, {".experts.": modelopt_nvfp4})
    plain = ["mlp*", "router*", "self_attn*", "per_layer_input_gate", "per_layer_projection"]
    ignore = [f"model.language_model.layers.{i}.{each}" for i in range(5) for each in plain]
    ignore += ["lm_head", "model.vision_tower*", "model.language_model.per_layer_model_projection"]
    edit_json(folder / "config.json", quantization_config=MODELOPT | {"ignore": ignore})
    model = load(folder)
    assert_same_logits(our_logits(model, IDS), expected)
    assert schemes_of(load(folder, load_format="dummy")) == schemes_of(model)
    assert sum(map(bool, schemes_of(model))) == 2 * 5


def test_the_shipped_shape(pytestconfig):
    config = read_config(ModelSettings(pytestconfig.rootpath / "benchmarks/shapes/gemma-4-26b-a4b"))
    shapes = weight_shapes(config)
    assert shapes["model.layers.5.self_attn.k_proj.weight"] == (2 * 512, 2816)
    assert "model.layers.5.self_attn.v_proj.weight" not in shapes
    assert config.num_parameters == pytest.approx(25.2e9, rel=0.005)  # as its model card says
    assert config.max_whole_span == 280
