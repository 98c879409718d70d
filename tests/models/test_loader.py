import json
import pickle
import re
import shutil
import sys
from fractions import Fraction
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from sapwood.models.checkpoint import Checkpoint
from sapwood.models.config_files import read_json
from sapwood.models.decoder import EMBEDDING, HEAD
from sapwood.models.resident import MappedFiles
from sapwood.protocol.errors import StartupError
from tests.checkpoints import tiny_checkpoint
from tests.models.driving import (
    assert_matches_transformers,
    edit_json,
    load,
    loaded_weights,
    our_logits,
    random_ids,
    store,
    stored,
    their_model,
)
from tests.models.variants import FAMILIES

NORM = "model.norm.weight"
KEYS = "model.layers.1.self_attn.k_proj.weight"
INDEX = "model.safetensors.index.json"


@pytest.fixture
def folder(tmp_path):
    return tiny_checkpoint(tmp_path / "whole")


@pytest.fixture
def sharded(folder, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.save_pretrained(tmp_path / "sharded", max_shard_size="20KB")
    return tmp_path / "sharded"


def rewrite(folder, changes):
    """None removes a tensor."""
    kept = {name: x for name, x in (stored(folder) | changes).items() if x is not None}
    store(folder, kept)


def assert_holds(weights, expected):
    torch.testing.assert_close(weights, expected, atol=0, rtol=0)


def assert_refused(folder, message, **keywords):
    with pytest.raises(StartupError, match=message) as caught:
        load(folder, **keywords)
    assert "\n" not in str(caught.value)


def test_weights_are_converted_to_the_chosen_dtype(folder):
    expected = {name: x.bfloat16() for name, x in stored(folder).items()}
    assert_holds(loaded_weights(folder, torch.bfloat16), expected)


def test_only_the_shards_in_the_index_are_fetched(folder, sharded, monkeypatch):
    shards = {path.name for path in sharded.glob("*.safetensors")}
    (sharded / "consolidated.safetensors").write_text("the same weights, in another layout")
    asked = set()
    monkeypatch.setattr(Checkpoint, "fetch", lambda _, names: asked.update(names) or sharded)

    assert_holds(loaded_weights(sharded), stored(folder))
    assert len(shards) > 3
    configs = {"config.json", "generation_config.json", "hf_quant_config.json", "modules.json"}
    assert asked == shards | configs | {"model.safetensors", INDEX}


def test_faulty_shards(sharded):
    files = json.loads((sharded / INDEX).read_text())["weight_map"]
    shutil.copy(sharded / files[KEYS], sharded / "again.safetensors")
    for weight_map, message in [
        (files | {"x": "again.safetensors"}, "in another shard too"),
        (files | {KEYS: "gone.safetensors"}, "lacks gone.safetensors"),
        (files | {KEYS: "../whole/model.safetensors"}, "files in its folder"),
        (None, "weight_map"),
    ]:
        edit_json(sharded / INDEX, weight_map=weight_map)
        assert_refused(sharded, message)


@pytest.mark.parametrize("in_file", ["embedding", "head", "both", "both, differing"])
def test_tied_embeddings(tmp_path, caplog, in_file):
    folder = tiny_checkpoint(tmp_path, tie_word_embeddings=True)
    matrix = stored(folder)[EMBEDDING]
    changes = {
        "embedding": {HEAD: None},
        "head": {EMBEDDING: None, HEAD: matrix},
        "both": {HEAD: matrix},
        "both, differing": {HEAD: matrix.flip(0)},
    }
    rewrite(folder, changes[in_file])
    assert_matches_transformers(folder)
    model, differing = load(folder), in_file == "both, differing"
    assert (model.head.matrix is model.embedding.matrix) != differing
    assert ("differs from the embeddings" in caplog.text) == differing


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({HEAD: None}, "no lm_head.weight, and tie_word_embeddings is false"),
        ({KEYS: None}, f"lacks {KEYS},"),
        ({KEYS: None, NORM: None}, f"lacks {KEYS} and 1 more"),
        ({KEYS.replace("weight", "bias"): torch.ones(32)}, r"holds .*k_proj\.bias"),
        ({NORM: torch.ones(1)}, rf"{NORM} is \[1\] .* \[64\]"),
        ({NORM: torch.ones(64, dtype=torch.int8)}, f"{NORM} is stored as torch.int8"),
        ({NORM: torch.ones(64).to(torch.float8_e4m3fn)}, "float8"),
    ],
)
def test_a_checkpoint_must_match_its_config(folder, changes, message):
    rewrite(folder, changes)
    assert_refused(folder, message)


def test_stored_rope_tables_are_passed_over(folder):
    expected = stored(folder)
    rewrite(folder, {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)})
    assert_holds(loaded_weights(folder), expected)


def test_experts_may_be_stored_as_one_tensor(tmp_path):
    folder = tiny_checkpoint(tmp_path, "mixtral")
    expected = loaded_weights(folder)
    store(folder, their_model(folder).state_dict())
    assert "model.layers.0.mlp.experts.gate_up_proj" in stored(folder)
    assert_holds(loaded_weights(folder), expected)


def test_deepseeks_draft_layer_is_passed_over(tmp_path):
    folder, _ = FAMILIES["deepseek_v3"](tmp_path)
    rewrite(folder, {"model.layers.2.enorm.weight": torch.ones(64)})
    load(folder)
    assert_refused(
        folder, "holds .*enorm", json_model_override_args={"num_nextn_predict_layers": 0}
    )


def test_of_a_gemma_3_that_can_see_the_language_model_is_loaded(tmp_path):
    folder, _ = FAMILIES["gemma3"](tmp_path)
    expected, text = our_logits(load(folder), [5] * 20), read_json(folder / "config.json")
    renamed = {f"language_model.{name}": x for name, x in stored(folder).items()}
    store(folder, renamed | {"vision_tower.vision_model.head.bias": torch.ones(3)})
    outer = {"architectures": ["Gemma3ForConditionalGeneration"], "text_config": text}
    (folder / "config.json").write_text(json.dumps(outer))
    assert torch.equal(our_logits(load(folder), [5] * 20), expected)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_copied_tensor_leaves_memory_but_keeps_its_values(tmp_path):
    def mapped_kib():
        return int(re.search(r"RssFile:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    store(tmp_path, {"x": torch.ones(4 << 20)})
    in_file, in_memory = Checkpoint(str(tmp_path)).tensors()["x"], torch.ones(4 << 20)
    files = MappedFiles()
    assert in_file.all()
    before = mapped_kib()
    files.release(in_file)
    files.release(in_memory)
    assert before - mapped_kib() > 15_000
    assert in_file.all() and in_memory.all()


def test_a_download_that_was_cut_short(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    assert_refused(folder, "cannot read .*model.safetensors")


@pytest.mark.parametrize("zipped", [True, False])
def test_pytorch_files_load_only_on_request(folder, zipped):
    expected = stored(folder)
    torch.save(expected, folder / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    (folder / "model.safetensors").unlink()
    assert_refused(folder, "neither model.safetensors .* --load-format")
    try:
        torch.load(folder / "pytorch_model.bin", weights_only=True)
    except pickle.UnpicklingError:  # newer releases read only the zip container safely
        assert not zipped
        assert_refused(folder, "from before PyTorch 1.6.* use safetensors", load_format="pt")
    else:
        assert_holds(loaded_weights(folder, load_format="pt"), expected)


@pytest.mark.parametrize(
    ("content", "message"), [(Fraction(1, 2), "could run code"), ([1], "tensors by name")]
)
def test_pytorch_files_hold_tensors_only(folder, content, message):
    torch.save({NORM: content}, folder / "pytorch_model.bin")
    assert_refused(folder, message, load_format="pt")


def test_too_little_memory(folder):
    # More than any address space holds, so nothing is really allocated.
    overrides = {"vocab_size": 2**52}
    assert_refused(
        folder, "weights need .* GiB", load_format="dummy", json_model_override_args=overrides
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_dummy_weights_are_seeded_and_keep_a_deep_model_in_range(tmp_path, family, dtype):
    (tiny_checkpoint(tmp_path, family) / "model.safetensors").unlink()
    tied = family == "qwen3"
    edit_json(
        tmp_path / "config.json", num_hidden_layers=40, layer_types=None, tie_word_embeddings=tied
    )
    model = load(tmp_path, dtype, load_format="dummy")
    weights = loaded_weights(tmp_path, dtype, load_format="dummy")

    assert_holds(loaded_weights(tmp_path, dtype, load_format="dummy"), weights)
    assert all(weight.std() > 0 for weight in weights.values())
    assert 0.7 < our_logits(model, random_ids(11), dtype=dtype).float().std() < 1.4
