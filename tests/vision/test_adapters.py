"""Adapters on a vision tower, against PEFT."""

import copy

import pytest
import torch
from msgspec.structs import replace

from sapwood.protocol.errors import StartupError
from tests.adapters.making import adapted_model, make_adapter
from tests.adapters.test_worker import changed, long, pair
from tests.vision.pictures import noise
from tests.vision.test_worker import TEXT, Driver
from tests.worker.test_loop import joined, run

EVERY_MATRIX = r".*(proj|fc\d|qkv|linear_\d|merger\.mlp\.[02]|(patch|position)_embedding|pos_embed)"
TEXT_ONLY = r".*(language|text)_model.*o_proj"


@pytest.mark.parametrize(
    "family",
    [
        "llava",
        "qwen2.5-vl",
        *map(long, ["gemma3", "gemma4-small", "idefics3", "llava-siglip", "onevision", "qwen3-vl"]),
    ],
)
def test_one_image_under_several_adapters_and_none(family, oracle_of, tmp_path):
    oracle, image = oracle_of(family), noise(58, 25)
    auto = type(oracle.model)
    kinds = [EVERY_MATRIX, ["k_proj", "qkv"], TEXT_ONLY]
    if family == "gemma4-small":  # each projection lies inside its clamps, the audio tower's too
        kinds[:2] = r".*(\.linear|input_proj|embedding_projection)", ["k_proj.linear"]
    paths = [
        make_adapter(tmp_path / str(seed), oracle.folder, seed, auto=auto, target_modules=modules)
        for seed, modules in enumerate(kinds)
    ]
    driver = Driver(oracle, "cuda" if torch.cuda.is_available() else "cpu", lora_paths=paths)
    for adapter_id, path in enumerate(paths, 1):
        driver.worker.runner.adapters.load(adapter_id, path)
    requests = [replace(driver.request(TEXT, image, 3), adapter=each) for each in range(4)]
    results = run(driver.worker, requests)
    # The adapter that leaves the tower alone shares the base model's features.
    assert driver.num_encoded == 3 * len(requests[0].spans)
    for path, events in zip([None, *paths], results, strict=True):
        adapted, output = copy.copy(oracle), joined(events, "token_ids")
        if path:
            adapted.model = adapted_model(oracle.folder, path, auto).get_base_model()
        ours = torch.tensor([each.logprob for each in joined(events, "logprobs")])
        theirs, plain = (
            x.logprobs(TEXT, [image], output)[range(3), output] for x in (adapted, oracle)
        )
        torch.testing.assert_close(ours, theirs, atol=5e-4, rtol=0)
        assert not path or (ours - plain).abs().max() > 0.01


@pytest.mark.parametrize(
    ("module", "named"),
    [
        ("encoder.layers.0.mlp.q_proj", "no matrix"),
        ("encoder.layers.3.self_attn.q_proj", "no matrix"),
        ("encoder.layers.2.self_attn.q_proj", r"is \[16, 64\]"),  # a layer that never runs
        ("post_layernorm", "no matrix"),
    ],
)
def test_one_for_another_tower_is_refused(oracle_of, tmp_path, module, named):
    oracle, module = oracle_of("llava"), f"base_model.model.model.vision_tower.{module}"
    source = make_adapter(tmp_path / "source", oracle.folder, auto=type(oracle.model))
    adapters = Driver(oracle, "cpu", enable_lora=True).worker.runner.adapters
    with pytest.raises(StartupError, match=f"{module}.lora_A.weight.*{named}"):
        adapters.load(1, changed(source, tmp_path / "bad", pair(module)))
