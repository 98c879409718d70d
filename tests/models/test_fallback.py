"""`--model-impl transformers`."""

import json
import logging
from dataclasses import replace

import pytest
import torch

from sapwood.models.config import read_config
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
from tests.models.serving import logprob_errors
from tests.models.variants import DEEPSEEK, FIRST_SLIDES, GEMMA2, UNGROUPED

MODELS = {
    "olmo2": {},
    "cohere2": {"sliding_window": 7, "layer_types": FIRST_SLIDES, "logit_scale": 0.6},
    "gpt_neox": UNGROUPED,
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    # These have families too. They show soft caps, and values that are narrower than keys.
    "gemma2": GEMMA2,
    "deepseek_v3": DEEPSEEK,
}


@pytest.mark.parametrize("model_type", MODELS)
def test_in_a_worker(tmp_path, model_type):
    folder = tiny_checkpoint(tmp_path, model_type, **MODELS[model_type])
    assert logprob_errors(folder, folder, device="cpu", model_impl="transformers").max() < 3e-4


@pytest.mark.parametrize("settings", [{}, {"attention_backend": "torch_native"}])
def test_in_16_bits(tmp_path, settings):
    folder = tiny_checkpoint(tmp_path, "olmo2")
    errors = logprob_errors(folder, folder, device="cpu", dtype="bfloat16", **settings)
    assert errors.median() < 0.06


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ["olmo2", "cohere2", "gpt_neox", "olmoe"])
def test_on_a_gpu(tmp_path, model_type):
    folder = tiny_checkpoint(tmp_path, model_type, **MODELS[model_type])
    assert logprob_errors(folder, folder, device="cuda", graphs=model_type != "olmoe").max() < 3e-4


def test_it_is_picked_with_a_log_line_and_runs_no_code_from_the_folder(tmp_path, caplog):
    folder = tiny_checkpoint(tmp_path, "olmo2")
    (folder / "custom_generate").mkdir()
    for file in ("own.py", "custom_generate/generate.py"):
        (folder / file).write_text("raise SystemExit('code from the folder ran')")
    edit_json(
        folder / "config.json",
        auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"},
        attn_implementation="own",
    )
    with caplog.at_level(logging.INFO, "sapwood"):
        load(folder, trust_remote_code=True)
    assert "Running Olmo2ForCausalLM with transformers" in caplog.text
    with pytest.raises(StartupError, match="Olmo2ForCausalLM is not supported: drop --model-impl"):
        load(folder, model_impl="sapwood")


@pytest.mark.parametrize(("model_type", "named"), [("olmoe", "mlp.gate"), ("gpt2", "c_attn")])
def test_deterministic_mode_refuses_products_that_are_not_ours(tmp_path, model_type, named):
    folder = tiny_checkpoint(tmp_path, model_type, **MODELS.get(model_type, UNGROUPED))
    with pytest.raises(StartupError, match=f"{named} rounds by the batch"):
        load(folder, model_impl="transformers", enable_deterministic_inference=True)


def test_features_replace_embeddings(tmp_path):
    model, token_ids = load(tiny_checkpoint(tmp_path, "olmo2")), random_ids(5)
    expected, forward = our_logits(model, token_ids), model.forward
    rows = stored(tmp_path)["model.embed_tokens.weight"][token_ids[1:3]]
    model.forward = lambda batch: forward(replace(batch, features=(torch.tensor([1, 2]), rows)))
    assert_same_logits(Sequences(model, [5]).step([token_ids[0], 0, 0, *token_ids[3:]]), expected)


def test_no_weight_is_left_random_or_unused(tmp_path):
    tensors, name = stored(tiny_checkpoint(tmp_path, "olmo2")), "model.norm.weight"
    for changed, message in [
        ({key: x for key, x in tensors.items() if key != name}, f"lacks {name}"),
        (tensors | {"model.norm.bias": torch.ones(64)}, "holds model.norm.bias"),
        (tensors | {name: torch.ones(3)}, "cannot load"),
    ]:
        store(tmp_path, changed)
        with pytest.raises(StartupError, match=message):
            load(tmp_path)
    assert our_logits(load(tmp_path, load_format="dummy"), [5, 6]).isfinite().all()


@pytest.mark.parametrize(
    ("architecture", "model_type", "fields", "reason"),
    [
        ("JambaForCausalLM", "jamba", {}, "recurrent layers.*nearest that runs is Llama"),
        ("GptOssForCausalLM", "gpt_oss", {"num_hidden_layers": 2}, "attention sinks"),
        ("BloomForCausalLM", "bloom", {}, "cannot replace its attention"),
        ("Olmo2ForCausalLM", "olmo2", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dyn"),
        ("RobertaForCausalLM", "roberta", {"is_decoder": True}, "positions depend"),
        ("Olmo2Model", "olmo2", {}, "ships no causal language model"),
    ],
)
def test_what_cannot_run_is_refused_by_name(tmp_path, architecture, model_type, fields, reason):
    fields = fields | {"architectures": [architecture], "model_type": model_type}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    with pytest.raises(StartupError, match=f"{architecture} .*{reason}"):
        read_config(ModelSettings(tmp_path, model_impl="transformers"))
