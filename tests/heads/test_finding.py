"""Which head a start takes, and what it says of one that does not fit."""

import shutil
from pathlib import Path

import pytest
import torch

from sapwood.models.config import read_config
from sapwood.models.heads.loading import find_head, head_bytes, read_head
from sapwood.models.pinning import pin_commits
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings
from sapwood.worker.device import MemoryInfo
from sapwood.worker.execution.cache_layout import CacheLayout
from sapwood.worker.startup.draft_head import Allotment, allot_with_head
from sapwood.worker.startup.sizing import choose_sizes
from tests.checkpoints import tiny_checkpoint
from tests.heads.drafting import load_with_head, our_drafts, their_eagle3_drafts
from tests.heads.making import eagle3_head, with_mtp
from tests.models.driving import CPU, assert_same_logits, edit_json, random_ids, store, stored
from tests.models.variants import VARIANTS

SHAPES = Path(__file__).parents[2] / "benchmarks/shapes"
IDS, GIB = random_ids(12), 1 << 30


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    """Without a head, and with one."""
    folder, _ = VARIANTS["glm4_moe"](tmp_path_factory.mktemp("glm") / "without")
    with_mtp(headed := shutil.copytree(folder, folder.parent / "with"))
    return folder, headed


def allotted(folder, free_gib=80.0, **keywords):
    settings = ModelSettings(folder, **keywords)
    config, device, dtype = read_config(settings), torch.device("cuda"), torch.bfloat16
    memory = MemoryInfo(int(free_gib * GIB), int(free_gib * GIB))

    def allot(head):
        layout = CacheLayout.of(config, 64, dtype, dtype, head and head.spec)
        sizes = choose_sizes(settings, config, device, dtype, layout, memory, head)
        return Allotment(head, layout, sizes)

    return allot_with_head(allot, find_head(settings, config), settings, CPU, dtype)


def test_a_checkpoints_own_head_is_taken_unless_a_flag_says_otherwise(glm, caplog):
    without, headed = glm
    for algorithm in (None, "NEXTN", "EAGLE", "mtp"):
        assert allotted(headed, speculative_algorithm=algorithm).head
    assert allotted(headed, speculative_draft_model_path=headed).head
    for keywords in ({"speculative_algorithm": "NGRAM"}, {"is_embedding": True}):
        assert not allotted(headed, **keywords).head
    assert not allotted(without).head  # though its config announces one
    assert not caplog.records
    with pytest.raises(StartupError, match="has no MTP head"):
        allotted(without, speculative_algorithm="NEXTN")


def test_a_broken_head_stops_only_a_start_that_asks_for_it(glm, tmp_path, caplog):
    folder = shutil.copytree(glm[1], tmp_path / "broken")
    store(folder, {name: x for name, x in stored(folder).items() if "hnorm" not in name})
    assert not allotted(folder).head
    assert "hnorm" in caplog.text
    with pytest.raises(StartupError, match=r"MTP head: .* lacks model\.layers\.2\.hnorm"):
        allotted(folder, speculative_algorithm="NEXTN")


def test_a_head_that_was_exported_alone(glm, tmp_path):
    without, headed = glm
    own = {name: x for name, x in stored(headed).items() if ".layers.2." in name}
    store(tmp_path, {name.replace(".layers.2.", ".layers.0."): x for name, x in own.items()})
    shutil.copy(headed / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", num_hidden_layers=1)
    model = load_with_head(without, speculative_draft_model_path=tmp_path)
    assert our_drafts(model, IDS).equal(our_drafts(load_with_head(headed), IDS))
    with pytest.raises(StartupError, match="STANDALONE"):
        load_with_head(headed, speculative_draft_model_path=without)


def test_a_head_gives_way_where_memory_is_short(caplog):
    folder, dummy = SHAPES / "qwen3.5-9b", {"load_format": "dummy"}
    head, layout, _ = allotted(folder, **dummy)
    assert layout.kv_places[32].group == layout.kv_places[31].group
    plain = allotted(folder, speculative_algorithm="NONE", **dummy).cache_layout
    state_bytes = [each.shape.state_pages * each.page_bytes for each in (layout, plain)]
    assert state_bytes[0] < state_bytes[1] + layout.page_bytes
    assert 1.2 < head_bytes(head, torch.bfloat16) / GIB < 1.3
    assert not allotted(folder, 28, **dummy).head
    assert "NEXTN runs it anyway" in caplog.text
    assert allotted(folder, 28, speculative_algorithm="NEXTN", **dummy).head


def test_the_published_shape_of_an_eagle3_head():
    path = SHAPES / "eagle3-llama-3.1-8b"
    settings = ModelSettings(
        SHAPES / "llama-3.1-8b", load_format="dummy", speculative_draft_model_path=path
    )
    head = read_head(find_head(settings, read_config(settings)), settings, CPU, torch.bfloat16)
    assert (head.spec.taps, len(head.token_ids)) == ((2, 16, 29), 32000)


@pytest.mark.parametrize(("size", "is_copy"), [(64, True), (64, False), (32, False)])
def test_embeddings_are_borrowed_unless_they_differ(llama, tmp_path, size, is_copy):
    window = {"use_sliding_window": True, "sliding_window": 5}
    oracle = eagle3_head(tmp_path, llama, hidden_size=size, **window)
    theirs = stored(llama)["model.embed_tokens.weight"]
    table = theirs if is_copy else theirs.flip(0)[:, :size].contiguous()
    store(tmp_path, stored(tmp_path) | {"embed_tokens.weight": table.half() if is_copy else table})
    model = load_with_head(llama, speculative_draft_model_path=tmp_path)
    assert model.draft_head.spec.has_embedding != is_copy
    expected = their_eagle3_drafts(llama, oracle, IDS, [0, 1, 2], table, window=5)
    assert_same_logits(our_drafts(model, IDS), expected)


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"hidden_size": 128}, {}, "hidden size is 128, and this one's is 64"),
        ({"vocab_size": 300}, {}, "vocabulary is 300"),
        ({"eagle_aux_hidden_state_layer_ids": [2, 18, 33]}, {}, "the model has 2"),
        ({"num_hidden_layers": 2}, {}, "one layer"),
        ({"intermediate_size": 80}, {}, r"gate_proj.weight is \[96, 64\]"),
        ({"speculators_model_type": "dflash"}, {}, "is no EAGLE-3 head"),
        ({}, {"d2t": torch.full((96,), 200)}, "d2t leads outside"),
        ({}, {"d2t": torch.zeros(5).long()}, "d2t of 96 integers"),
        ({}, {"mask_hidden": torch.zeros(3)}, "holds mask_hidden"),
    ],
)
def test_a_head_that_does_not_match_is_refused(llama, tmp_path, config, tensors, message):
    eagle3_head(tmp_path, llama)
    edit_json(tmp_path / "config.json", **config)
    store(tmp_path, stored(tmp_path) | tensors)
    with pytest.raises(StartupError, match=f"^--speculative-draft-model-path: .*{message}"):
        allotted(llama, speculative_draft_model_path=tmp_path)


def test_a_pickled_head_is_read_only_when_asked(llama, tmp_path):
    eagle3_head(tmp_path, llama)
    torch.save(stored(tmp_path), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(StartupError, match="--speculative-draft-load-format"):
        allotted(llama, speculative_draft_model_path=tmp_path)
    keywords = {"speculative_draft_model_path": tmp_path, "speculative_draft_load_format": "pt"}
    assert allotted(llama, **keywords).head


@pytest.mark.parametrize("first_step", [pin_commits, read_config])
def test_a_head_is_no_model(first_step):
    with pytest.raises(StartupError, match="is a draft head"):
        first_step(ModelSettings(SHAPES / "eagle3-llama-3.1-8b"))
