"""A model cut between threads computes what the whole one does."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from sapwood.kernels.reference.ops import ReferenceOps
from sapwood.models.config import read_config
from sapwood.models.loader import load_model, outline
from sapwood.models.shard import Shard
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings
from sapwood.worker.execution.cache_layout import CacheLayout
from tests.checkpoints import tiny_checkpoint
from tests.models.driving import CPU, assert_same_logits, edit_json, load, our_logits, random_ids
from tests.models.variants import VARIANTS

# Between them: biases, a tied head, norms by head and across them, shared experts and latents.
QUICK = ["gpt2", "stablelm", "qwen2_moe", "deepseek_v3", "minimax_m2"]
QUICK += ["qwen3_next", "granitemoehybrid"]  # inputs dealt by head, and a group on several ranks
QUANTIZED = Path(__file__).parents[1] / "models/quantized/fixtures"


class Threads:
    """Collectives between the threads that share a barrier and a table."""

    replayable = False

    def __init__(self, rank, barrier, table):
        self.rank, self.barrier, self.table = rank, barrier, table

    def exchange(self, x):
        self.table[self.rank] = x.clone()
        self.barrier.wait()
        everyone = list(self.table)
        self.barrier.wait()
        return everyone

    def sum(self, x):
        return x.copy_(sum(self.exchange(x)))

    def max(self, x):
        return x.copy_(torch.stack(self.exchange(x)).amax(0))

    def broadcast(self, x):
        return x.copy_(self.exchange(x)[0])

    def gather(self, x):
        return self.exchange(x) * (self.rank == 0)


def sharded_logits(folder, size, token_ids, **keywords):
    settings = ModelSettings(folder, tp_size=size, **keywords)
    barrier, table = threading.Barrier(size, timeout=60), [None] * size
    shards = [Shard(rank, size, Threads(rank, barrier, table)) for rank in range(size)]
    models = [
        load_model(read_config(settings), settings, ReferenceOps(), CPU, torch.float32, shard)
        for shard in shards
    ]
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(lambda model: our_logits(model, token_ids), models))[0]  # noqa: RUF015


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in QUICK else pytest.mark.long) for x in VARIANTS]
)
def test_shards_give_the_logits_of_the_whole(tmp_path, name):
    (folder, _), token_ids = VARIANTS[name](tmp_path), random_ids(20)
    whole = our_logits(load(folder), token_ids)
    for size in (2, 4):
        assert_same_logits(sharded_logits(folder, size, token_ids), whole)


@pytest.mark.parametrize(
    "name", ["awq", "gptq-4-ordered", "gptq-8", "compressed-packed", "fp8-blocks"]
)
def test_a_quantised_checkpoint_is_cut_inside_its_groups_too(name):
    folder, token_ids = QUANTIZED / name, [3, 1, 4, 1, 5, 9]
    whole = our_logits(load(folder), token_ids)
    # Where inputs are rounded too, a narrower piece gets a scale of its own.
    for size in (2,) if name == "fp8-blocks" else (2, 4):
        assert_same_logits(sharded_logits(folder, size, token_ids), whole)


@pytest.mark.parametrize("scheme", ["int8dq", "int8wo", "fp8wo", "int4wo-32"])
def test_shards_that_are_quantised_at_load_lose_no_more_than_the_whole(llama, scheme):
    token_ids = random_ids(40)
    exact = our_logits(load(llama), token_ids)
    whole = our_logits(load(llama, torchao_config=scheme), token_ids)
    sharded = sharded_logits(llama, 2, token_ids, torchao_config=scheme)
    assert 0.5 < (sharded - exact).norm() / (whole - exact).norm() < 1.2


@pytest.mark.parametrize("vocab", [5, 259])
def test_random_weights_and_a_vocabulary_that_does_not_divide(tmp_path, vocab):
    folder, token_ids = tiny_checkpoint(tmp_path, vocab_size=vocab), [3, 1, 4, 1]
    whole = our_logits(load(folder, load_format="dummy"), token_ids)
    assert_same_logits(sharded_logits(folder, 4, token_ids, load_format="dummy"), whole)


@pytest.fixture(scope="module")
def llama_70b(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("70b")).joinpath("config.json").write_text("{}")
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "vocab_size": 128256}
    counts = {"num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8}
    edit_json(folder / "config.json", architectures=["LlamaForCausalLM"], **sizes, **counts)
    edit_json(folder / "config.json", model_type="llama")
    return folder


@pytest.mark.parametrize("size", [8, 16])
def test_a_rank_holds_only_its_share_and_sizing_knows_it(llama_70b, size):
    config = read_config(ModelSettings(llama_70b, tp_size=size))
    first, last = (
        sum(
            math.prod(part.held_shape)
            for linear in outline(config, Shard(rank, size)).weights.linears
            for part in linear.parts
        )
        for rank in (0, size - 1)
    )
    assert first - last == config.vocab_size * config.hidden_size
    assert last == pytest.approx(config.num_parameters / size, rel=0.02)
    assert first <= config.rank_parameters < 1.02 * first
    layout = CacheLayout.of(config, 1, torch.float16, torch.float16)
    assert layout.page_bytes == 80 * 2 * 128 * 2  # one KV head


def test_a_size_that_does_not_divide_is_refused_with_those_that_do(llama_70b):
    with pytest.raises(StartupError, match=r"--tp-size 6 .* are 1, 2, 4, 8, 16, 32, 64$"):
        read_config(ModelSettings(llama_70b, tp_size=6))
    narrow = {"json_model_override_args": {"intermediate_size": 28676}}
    with pytest.raises(StartupError, match=r"--tp-size 8 .* are 1, 2, 4$"):
        read_config(ModelSettings(llama_70b, tp_size=8, **narrow))
