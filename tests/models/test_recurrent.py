"""What is the recurrent families' own. test_families.py compares each with transformers."""

import json
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoModelForSequenceClassification

from sapwood.kernels.interface import Quantized
from sapwood.models.config import read_config
from sapwood.models.loader import weight_shapes
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings
from tests.checkpoints import tiny_checkpoint
from tests.models.driving import (
    assert_matches_transformers,
    assert_same_logits,
    edit_json,
    load,
    our_logits,
    random_ids,
    store,
    stored,
    their_model,
)
from tests.models.serving import logprob_errors
from tests.models.test_pooling import PROMPT, last_state, pooled
from tests.models.variants import DELTA, DELTA_MOE, GRANITE4, LFM2, NEMOTRON, NO_EXPERTS, VARIANTS

SHAPES = Path(__file__).parents[2] / "benchmarks/shapes"
IDS = random_ids(20)


def read(folder, architecture, **fields):
    fields |= {"architectures": [f"{architecture}ForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(fields))
    return read_config(ModelSettings(folder))


def test_a_step_keeps_to_its_limits(tmp_path):
    """In a prompt, since transformers forgets them when it decodes."""
    fields = NEMOTRON | {"time_step_limit": (0.4, 1.0)}
    assert_matches_transformers(tiny_checkpoint(tmp_path, "nemotron_h", **fields))


@pytest.mark.parametrize("kind", ["attention", "mamba"])
def test_granite_with_layers_of_one_kind(tmp_path, kind):
    fields = GRANITE4 | NO_EXPERTS | {"layer_types": [kind] * 3, "position_embedding_type": "rope"}
    folder = tiny_checkpoint(tmp_path, "granitemoehybrid", **fields)
    assert logprob_errors(folder, folder, device="cpu").max() < 3e-4


@pytest.mark.parametrize("infinity", [math.inf, {"__float__": "Infinity"}])
def test_nemotron_as_it_is_published(tmp_path, infinity):
    folder, _ = VARIANTS["nemotron_h with experts"](tmp_path)
    expected, tensors = our_logits(load(folder), IDS), stored(folder)
    assert "backbone.layers.1.mixer.experts.0.up_proj.weight" in tensors
    store(folder, tensors | {"mtp.layers.0.eh_proj.weight": torch.ones(64, 128)})
    edit_json(
        folder / "config.json",
        drop=["layers_block_type"],
        hybrid_override_pattern="ME*EM",
        num_hidden_layers=5,
        time_step_limit=[0.0, infinity],
        rms_norm_eps=1e-5,  # which its code does not read
    )
    assert torch.equal(our_logits(load(folder), IDS), expected)


def test_lfm2s_own_keys_outrank_the_usual_ones(tmp_path):
    fields = {"block_ff_dim": 6656, "intermediate_size": 4608, "full_attn_idxs": [2, 5]}
    config = read(tmp_path, "Lfm2", num_hidden_layers=6, tie_embedding=False, **fields)
    assert list(config.attention_layers) == [2, 5] and not config.tied_embeddings
    assert config.layers[0].mlp_width == 4608


def test_granite_4_h_tiny_has_as_many_numbers_as_its_checkpoint(tmp_path):
    config = read(
        tmp_path,
        "GraniteMoeHybrid",
        layer_types=(["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 4,
        num_hidden_layers=40,
        vocab_size=100352,
        hidden_size=1536,
        intermediate_size=512,
        num_attention_heads=12,
        num_key_value_heads=4,
        num_local_experts=64,
        mamba_n_heads=48,
        mamba_d_state=128,
        tie_word_embeddings=True,
    )
    assert sum(shape.numel() for shape in weight_shapes(config).values()) == 6_939_037_248


@pytest.mark.parametrize(
    ("name", "billions"), [("0.8b", 0.75), ("9b", 8.95), ("35b-a3b", 34.66)], ids=str
)
def test_qwen35s_published_configs(name, billions):
    config = read_config(ModelSettings(SHAPES / f"qwen3.5-{name}"))
    assert round(config.num_parameters / 1e9, 2) == billions and config.vision
    assert len(config.state_shapes) == 3 * len(config.attention_layers)
    assert (config.rope.head_size, config.rope.mrope_section) == (64, (11, 11, 10))


def test_qwen35_as_a_text_model_passes_over_its_tower_and_its_draft_layer(tmp_path):
    from tests.vision.oracles import Qwen35

    folder = Qwen35(tmp_path, **DELTA).folder
    store(folder, stored(folder) | {"mtp.fc.weight": torch.ones(64, 128)})
    text = load(folder, json_model_override_args={"vision_config": None})
    assert text.tower is None
    assert torch.equal(our_logits(text, IDS), our_logits(load(folder), IDS))


def test_qwen35s_experts_are_published_in_stacks_and_its_fp8_one_by_one(tmp_path):
    folder, _ = VARIANTS["qwen3_5_moe"](tmp_path)
    assert any(".experts.0.gate_proj" in name for name in stored(folder))
    expected, stacked = our_logits(load(folder), IDS), their_model(folder).state_dict()
    assert stacked["model.layers.0.mlp.experts.down_proj"].shape == (8, 64, 32)
    store(
        folder, {name.replace("model.", "model.language_model."): x for name, x in stacked.items()}
    )
    assert torch.equal(our_logits(load(folder), IDS), expected)


def test_qwen35s_context_is_stretched_as_its_makers_advise():
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 262144}
    rope = yarn | {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}
    for overrides in {"text_config": {"rope_parameters": rope}}, {"rope_scaling": yarn}:
        settings = ModelSettings(SHAPES / "qwen3.5-0.8b", json_model_override_args=overrides)
        config = read_config(settings)
        assert (config.context_length, config.hidden_size) == (4 * 262144, 1024)
        assert (config.rope.rope_theta, config.rope.head_size) == (1e7, 64)


@pytest.mark.parametrize(
    ("architecture", "fields", "message"),
    [
        ("Qwen3_5", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("Qwen3_5", {"attn_output_gate": False}, "attn_output_gate"),
        ("Qwen3_5", {"linear_num_value_heads": 24}, "linear_num_value_heads .* multiple"),
        ("Qwen3_5", {"layer_types": ["linear_attention"]}, "types of 1 layers.* is 32"),
        ("Qwen3_5Moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("Qwen3Next", {"hidden_act": "gelu"}, "hidden_act"),
        ("Lfm2", {"layer_types": ["sliding_attention"] * 32}, "layer_types"),
        ("Lfm2", {"conv_L_cache": 1}, "conv_L_cache"),
        ("NemotronH", {"hybrid_override_pattern": "M?"}, "hybrid_override_pattern"),
        ("NemotronH", {"hybrid_override_pattern": "M*\n"}, "hybrid_override_pattern"),
        ("NemotronH", {"num_hidden_layers": 5}, "num_hidden_layers"),
        ("NemotronH", {"mamba_hidden_act": "relu"}, "mamba_hidden_act"),
        ("NemotronH", {"n_groups": 3}, "n_groups"),
        ("GraniteMoeHybrid", {"normalization_function": "layernorm"}, "normalization_function"),
        ("GraniteMoeHybrid", {"position_embedding_type": "alibi"}, "position_embedding_type"),
    ],
)
def test_what_would_change_the_logits_is_refused_by_name(tmp_path, architecture, fields, message):
    with pytest.raises(StartupError, match=message):
        read(tmp_path, architecture, **fields)


@pytest.mark.parametrize(
    ("family", "fields"), [("qwen3_5_text", DELTA), ("lfm2", LFM2), ("nemotron_h", NEMOTRON)]
)
def test_a_checkpoint_without_a_head_embeds(tmp_path, family, fields):
    folder = tiny_checkpoint(tmp_path, family, auto=AutoModel, **fields)
    assert_same_logits(pooled(load(folder)), F.normalize(last_state(folder)))


@pytest.mark.parametrize(("family", "fields"), [("qwen3_5_text", DELTA), ("qwen3_next", DELTA_MOE)])
def test_sequence_classification(tmp_path, family, fields):
    auto = AutoModelForSequenceClassification
    model = load(tiny_checkpoint(tmp_path, family, auto=auto, **fields))
    assert_same_logits(pooled(model), their_model(tmp_path, auto)(torch.tensor([PROMPT])).logits)


def test_a_flag_rounds_the_delta_rules_inputs_and_spares_its_gates(tmp_path):
    folder, _ = VARIANTS["qwen3_5"](tmp_path)
    assert load(folder).layers[0].mixer.gates is None  # one product serves a plain model
    mixer = load(folder, quantization="fp8").layers[0].mixer
    assert isinstance(mixer.inputs.matrix, Quantized)
    assert not isinstance(mixer.gates.matrix, Quantized)


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("qwen3_5_text", DELTA | {"layer_types": ["linear_attention"] * 3}),
        ("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "M-M-"}),
    ],
)
def test_random_weights_remember_a_token_long_after_the_convolution(tmp_path, family, fields):
    model = load(tiny_checkpoint(tmp_path, family, **fields), load_format="dummy")
    one, other = (our_logits(model, [first, *random_ids(60)])[-1] for first in (5, 6))
    assert 0.7 < one.std() < 1.4 and 1e-3 < (one - other).abs().max() < 1
