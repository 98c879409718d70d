from pathlib import Path

import pytest
import torch

from sapwood.models.config import read_config
from sapwood.models.sizes import weight_bytes
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings
from sapwood.worker.device import MemoryInfo
from sapwood.worker.execution.cache_layout import CacheLayout
from sapwood.worker.profiler import summarize
from sapwood.worker.startup.sizing import GIB, choose_sizes, step_sizes

LLAMA_8B = Path(__file__).parents[2] / "benchmarks/shapes/llama-3.1-8b"
TOKEN_BYTES = 128 * 1024


def sizes_on(free_gib, shape=LLAMA_8B, **settings):
    settings = ModelSettings(shape, **settings)
    memory = MemoryInfo(int(free_gib * GIB), int(free_gib * GIB))
    config, dtype = read_config(settings), torch.bfloat16
    layout = CacheLayout.of(config, 64, dtype, dtype)
    return choose_sizes(settings, config, torch.device("cuda"), dtype, layout, memory)


@pytest.mark.parametrize(("card_gib", "min_pool_gib"), [(79, 56), (23, 3)])
def test_the_pool_takes_most_of_what_the_weights_leave(card_gib, min_pool_gib):
    pool_gib = sizes_on(card_gib).num_pages * 64 * TOKEN_BYTES / GIB
    assert min_pool_gib < pool_gib < card_gib - 15 - 2


def test_a_rank_sets_aside_less_for_its_share_of_a_step():
    def step_gib(tp_size):
        steps = {"tp_size": tp_size, "max_prefill_tokens": 65536}  # which outweigh the sampler
        pages = (sizes_on(79, chunked_prefill_size=n, **steps).num_pages for n in (32768, 65536))
        return (next(pages) - next(pages)) * 64 * TOKEN_BYTES / tp_size / GIB

    assert step_gib(1) / 4 < step_gib(4) < step_gib(1) / 2


def test_the_weights_include_what_a_cut_between_ranks_widens():
    """An eighth of 2,880 inputs is no whole number of MXFP4's groups, nor of their halves."""
    settings = ModelSettings(LLAMA_8B.with_name("gpt-oss-20b"), tp_size=8)
    config, down = read_config(settings), 24 * 32 * 2880 * 360
    plain_bytes = 2 * (config.rank_parameters - 2 * down)
    gate_and_up_bytes = weight_bytes(config, settings, torch.bfloat16) - plain_bytes
    assert 4.25 < 8 * gate_and_up_bytes / (2 * down) < 4.4


def test_the_tokens_asked_for_fit_as_many_short_requests_too_if_memory_allows():
    """A page's tokens take 13 more pages in the window layers."""
    gemma = LLAMA_8B.with_name("gemma-4-26b-a4b")
    sizes = sizes_on(79, gemma, max_total_tokens=64_000)
    assert (sizes.num_pages, sizes.pool_tokens) == (14_000, 64_000)
    sizes = sizes_on(79, gemma, max_total_tokens=640_000)
    assert (sizes.num_pages, sizes.pool_tokens) == (sizes_on(79, gemma).num_pages, 640_000)


def test_a_fraction_bounds_weights_and_pool_together():
    pool_gib = sizes_on(80, mem_fraction_static=0.5).num_pages * 64 * TOKEN_BYTES / GIB
    assert pool_gib == pytest.approx(40 - 14.96, abs=0.02)


@pytest.mark.parametrize(
    ("free_gib", "settings", "fix"),
    [
        (12, {}, "smaller model.*--tp-size"),
        (80, {"mem_fraction_static": 0.1}, "--mem-fraction-static"),
        (80, {"max_total_tokens": 10**6}, "--max-total-tokens"),
    ],
)
def test_too_little_memory_is_one_line_with_the_fix(free_gib, settings, fix):
    with pytest.raises(StartupError, match=f"^too little memory.*{fix}.*$"):
        sizes_on(free_gib, **settings)


@pytest.mark.parametrize(
    ("asked", "budget"), [(None, 8192), (100, 100), (-1, 16384), (10**6, 16384)]
)
def test_the_token_budget(asked, budget):
    assert sizes_on(79, chunked_prefill_size=asked).token_budget == budget


def test_a_small_model_takes_steps_that_outlast_their_launches():
    assert sizes_on(79, LLAMA_8B.with_name("qwen3-0.6b")).token_budget == 16384


def test_a_step_is_smaller_where_the_weights_leave_little():
    config, dtype = read_config(settings := ModelSettings(LLAMA_8B)), torch.bfloat16
    layout, memory = CacheLayout.of(config, 64, dtype, dtype), MemoryInfo(21 * GIB, 80 * GIB)
    sizes = choose_sizes(settings, config, torch.device("cuda"), dtype, layout, memory)
    assert sizes.token_budget == 4096 and sizes.num_pages * 64 > 16_000


@pytest.mark.parametrize(("name", "free_gib"), [("gpt-oss-20b", 16), ("qwen3.5-9b", 22)])
def test_fewer_requests_run_at_once_where_a_model_would_otherwise_not_start(name, free_gib):
    shape = LLAMA_8B.with_name(name)
    with pytest.raises(StartupError, match="too little memory"):
        sizes_on(free_gib, shape, max_running_requests=256)
    sizes = sizes_on(free_gib, shape)
    assert 32 <= sizes.max_running < 256 and sizes.pool_tokens > 4096
    assert sizes_on(79, shape).max_running == 256


def test_graph_sizes_end_at_the_limit():
    assert step_sizes(1) == [1]
    assert step_sizes(300) == [1, 2, 4, 8, 16, 32, 64, 128, 160, 192, 256, 300]


def test_a_profile_counts_overlapping_kernels_once():
    profile = summarize([(0, 10, "a"), (5, 14, "b"), (6, 8, "b"), (18, 20, "a")])
    assert (profile.span_s, profile.busy_s) == (20e-9, 16e-9)
    assert profile.kernels == [("a", 2, 12e-9), ("b", 2, 4e-9)]


def test_the_tower_shares_its_working_memory_and_the_sampler_does_not():
    """These and the layers each need about 2 GiB here, and the weights leave 14."""
    qwen = LLAMA_8B.with_name("qwen3.5-35b-a3b")
    page_gib = 1.25 / 1024
    assert 6.5 < sizes_on(79, qwen).num_pages * page_gib < 7.5
    assert sizes_on(79, qwen, max_running_requests=1024).num_pages * page_gib < 5
