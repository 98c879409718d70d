"""A head is cut, rounded, sized and updated as its model is."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from sapwood.kernels.backend import choose_backend
from sapwood.kernels.cpu.extension import is_built
from sapwood.kernels.interface import Quantized
from sapwood.kernels.reference import ops as reference
from sapwood.models import draft_head_spec
from sapwood.models.config import read_config
from sapwood.models.heads.loading import find_head, head_bytes, read_head
from sapwood.models.shard import Shard
from sapwood.models.weights import tensors_of
from sapwood.protocol.settings import ModelSettings
from sapwood.worker.updates.weights import WeightUpdater
from tests.checkpoints import tiny_checkpoint
from tests.heads.drafting import load_with_head, our_drafts
from tests.heads.making import eagle3_head, with_mtp
from tests.models.driving import CPU, assert_same_logits, random_ids, store, stored
from tests.models.quantized.test_published_fp8 import BLOCKS, ROWS, publish
from tests.models.variants import VARIANTS
from tests.ranks.test_shards import Threads
from tests.updates.test_refill import from_disk, send

IDS = random_ids(16)


@pytest.fixture(
    scope="module",
    params=["qwen3_5_moe", "eagle3", pytest.param("deepseek_v3", marks=pytest.mark.long)],
)
def headed(request, tmp_path_factory):
    """A model's folder, and the settings that give it a head."""
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "eagle3":
        eagle3_head(folder / "head", tiny_checkpoint(folder), num_logits=101)
        return folder, {"speculative_draft_model_path": folder / "head"}
    folder, _ = VARIANTS[request.param](folder)
    with_mtp(folder)
    return folder, {}


@pytest.fixture
def rounded(monkeypatch):
    """As heads of real sizes are."""
    monkeypatch.setattr(draft_head_spec, "_LEAST_ROUNDED_WIDTH", 0)


def drafts_of(folder, **keywords):
    return our_drafts(load_with_head(folder, **keywords), IDS)


def test_shards_give_the_logits_of_the_whole(headed):
    (folder, keywords), barrier, table = headed, threading.Barrier(2, timeout=60), [None] * 2
    shards = [Shard(rank, 2, Threads(rank, barrier, table)) for rank in range(2)]
    models = [load_with_head(folder, shard=each, tp_size=2, **keywords) for each in shards]
    with ThreadPoolExecutor(2) as pool:
        logits, _ = pool.map(lambda model: our_drafts(model, IDS), models)
    assert_same_logits(logits, drafts_of(folder, **keywords))


def test_eight_bits_change_little_and_read_less(headed, monkeypatch):
    folder, keywords = headed
    plain = load_with_head(folder, **keywords)
    exact = our_drafts(plain, IDS)
    monkeypatch.setattr(draft_head_spec, "_LEAST_ROUNDED_WIDTH", 0)
    model = load_with_head(folder, **keywords)
    assert 0 < (our_drafts(model, IDS) - exact).norm() < 0.03 * exact.norm()
    assert isinstance(model.draft_head.projection.matrix, Quantized)
    assert not any(isinstance(each.matrix, Quantized) for each in model.linears)
    assert model.draft_head.num_bytes < plain.draft_head.num_bytes


@pytest.mark.skipif(not is_built(), reason="needs the C++ kernels")
def test_the_cpus_packed_matrix_is_rounded_alike(headed, rounded):
    folder, keywords = headed
    ops = choose_backend(ModelSettings(folder), set(), CPU, torch.float32).ops
    packed = load_with_head(folder, ops, **keywords).draft_head.projection.matrix
    expected = load_with_head(folder, **keywords).draft_head.projection.matrix
    assert ops.unpack(packed).values.equal(expected.values)


@pytest.mark.parametrize("flags", [{}, {"load_format": "dummy"}, {"torchao_config": "fp8wo"}])
def test_its_size_is_known_before_it_loads(headed, rounded, flags):
    folder, keywords = headed
    settings = ModelSettings(folder, **keywords, **flags)
    head = read_head(find_head(settings, read_config(settings)), settings, CPU, torch.float32)
    linears = load_with_head(folder, **keywords, **flags).draft_head.weights.linears
    held = sum(x.nbytes for each in linears for x in tensors_of(each))
    assert head_bytes(head, torch.float32) == held


@pytest.mark.parametrize(
    ("name", "form", "spared"),
    [
        ("qwen3_5_moe", BLOCKS, r"mtp\.fc"),
        ("qwen3_next", BLOCKS, r"mtp\."),
        ("glm4_moe", ROWS, "eh_proj|shared_head"),
        ("deepseek_v3", BLOCKS, "eh_proj|shared_head"),
    ],
)
def test_a_head_that_came_in_fp8(tmp_path, monkeypatch, name, form, spared):
    monkeypatch.setattr(reference, "round_inputs", lambda x, _: x)
    (plain, _), folder = VARIANTS[name](tmp_path / "plain"), tmp_path / "fp8"
    with_mtp(plain)
    publish(plain, folder, form, spared)
    model = load_with_head(folder)
    assert_same_logits(our_drafts(model, IDS), drafts_of(plain))
    experts = [each for each in model.draft_head.weights.linears if each.kind == "experts"]
    assert {isinstance(each.matrix, Quantized) for each in experts} == {name != "qwen3_next"}


def test_an_updated_head_is_one_that_was_loaded_so(headed, rounded, tmp_path):
    folder, keywords = headed
    new = shutil.copytree(folder, tmp_path / "new")
    store(new, {name: x.flip(0) for name, x in stored(folder).items()})
    model = load_with_head(folder, **keywords)
    before, updates = our_drafts(model, IDS), WeightUpdater(model, ModelSettings(folder))
    from_disk(updates, new)
    assert our_drafts(model, IDS).equal(drafts_of(new, **keywords))
    send(updates, stored(folder))
    assert our_drafts(model, IDS).equal(before)


def test_an_update_without_the_head_keeps_it(tmp_path):
    folder, _ = VARIANTS["qwen3_5"](tmp_path / "with")
    without = shutil.copytree(folder, tmp_path / "without")
    with_mtp(folder)
    model = load_with_head(folder)
    before, updates = our_drafts(model, IDS), WeightUpdater(model, ModelSettings(folder))
    from_disk(updates, without)
    assert our_drafts(model, IDS).equal(before)
    assert updates.read("mtp.fc.weight", 2) == stored(folder)["mtp.fc.weight"][:2].tolist()
