"""Shares and turns, from given numbers."""

import random
from types import SimpleNamespace

import pytest
import torch

from sapwood.models.config import read_config
from sapwood.protocol.footprint import Footprint, Room, Share
from sapwood.protocol.settings import ModelSettings
from sapwood.server.catalog.shares import fit, shares_of
from sapwood.server.catalog.turns import LINGER_S, TURN_FACTOR, moves_for
from sapwood.worker.device import MemoryInfo
from sapwood.worker.execution.cache_layout import CacheLayout
from sapwood.worker.startup.sizing import GIB, PROCESS_BYTES, choose_sizes
from sapwood.worker.startup.survey import survey
from tests.checkpoints import tiny_checkpoint

CARD = {"cuda:0": 80}


def on_card(least, most=None):
    return Footprint(["cuda:0"], least, most or least)


@pytest.mark.parametrize(
    ("footprints", "expected"),
    [
        ([on_card(20, 80), on_card(2), on_card(3)], [75, 2, 3]),
        ([on_card(20, 80), on_card(30, 80), on_card(2)], [34, 44, 2]),
        ([on_card(20, 80), on_card(10, 12)], [68, 12]),
        ([on_card(50, 80), on_card(60, 80), on_card(2)], [78, 78, 2]),  # the two take turns
        ([on_card(90, 90), on_card(2)], [80, 2]),
    ],
)
def test_a_model_leaves_the_others_only_what_they_need(footprints, expected):
    assert [share.own_bytes for share in shares_of(footprints, CARD)] == expected


def test_shares_fit_together_whenever_needs_do():
    rng, capacity = random.Random(0), {"cuda:0": 100, "cuda:1": 60}
    num_fitting = 0
    for _ in range(500):
        places = [["cuda:0"], ["cuda:1"], ["cuda:0", "cuda:1"], ["cuda:0"] * 2]
        leasts = [rng.randint(1, 45) for _ in range(rng.randint(1, 5))]
        needs = [Footprint(rng.choice(places), n, n + rng.choice([0, 5, 99])) for n in leasts]
        pairs = list(zip(needs, shares_of(needs, capacity), strict=True))
        for need, share in pairs:
            assert need.least_bytes <= share.own_bytes <= min(need.most_bytes, share.whole_bytes)
        if fit([(each.devices, each.least_bytes) for each in needs], capacity):
            assert fit([(need.devices, share.own_bytes) for need, share in pairs], capacity)
            num_fitting += 1
    assert 100 < num_fitting < 450


def test_host_memory_is_divided_among_those_that_keep_prefixes_at_once():
    needs = [on_card(20, 80), on_card(20, 80), on_card(2), on_card(75, 80)]
    assert [share.num_host_tiers for share in shares_of(needs, CARD)] == [2, 2, 2, 1]


def test_on_a_card_a_share_bounds_the_pool_and_changes_no_step(tmp_path):
    settings = ModelSettings(str(tiny_checkpoint(tmp_path, num_hidden_layers=32)))
    config, device = read_config(settings), torch.device("cuda", 0)
    layout = CacheLayout.of(config, 16, torch.bfloat16, torch.bfloat16, None)

    def sizes(share, free_bytes):
        memory = MemoryInfo(free_bytes, 80 * GIB)
        own = settings.replace(share=share)
        return choose_sizes(own, config, device, torch.bfloat16, layout, memory)

    share = Share(2 * GIB, 80 * GIB)
    alone, first, last = sizes(None, 79 * GIB), sizes(share, 79 * GIB), sizes(share, 3 * GIB // 2)
    assert first == last and first.token_budget == alone.token_budget
    taken = PROCESS_BYTES["cuda"] + first.fixed_bytes + first.num_pages * layout.page_bytes
    assert 0 <= share.own_bytes - taken < layout.page_bytes


def test_a_survey_goes_by_the_memory_of_the_start_and_fits_a_context_to_its_model(tmp_path):
    settings = ModelSettings(str(tiny_checkpoint(tmp_path)), device="cpu", context_length=10**6)
    found = survey(settings, Room({"cpu": 1000 * GIB}, None))
    assert (found.context_length, found.capacity) == (8192, {"cpu": 1000 * GIB})
    assert found.footprint.least_bytes < GIB < found.footprint.most_bytes
    embedder = survey(settings.replace(is_embedding=True), Room({}, GIB))
    assert (embedder.outline.purpose, embedder.capacity) == ("embed", {"cpu": GIB})
    assert embedder.footprint.least_bytes == embedder.footprint.most_bytes


def model(name, size, state="loaded", **facts):
    """One that took 10 s to load, and was loaded and last used at 0."""
    usual = dict.fromkeys(["is_busy", "is_pinned", "is_updated", "is_closing"], False)
    return SimpleNamespace(
        name=name,
        state=state,
        footprint=on_card(size),
        share=Share(size, 80),
        devices=[] if state == "waiting" else ["cuda:0"],
        rank_bytes=size,
        **usual | {"used_s": 0, "loaded_s": 0, "load_time_s": 10} | facts,
    )


def moves(*models, now_s=1000):
    found = moves_for([each for each in models if each.state == "waiting"], models, CARD, now_s)
    return {
        k: "".join(each.name for each in moved) for k, moved in found._asdict().items() if moved
    }


def test_only_as_many_give_way_as_must_and_the_longest_idle_first():
    small, old, new = model("s", 2), model("o", 30, used_s=1), model("n", 30, used_s=2)
    assert moves(small, old, new, model("w", 18, "waiting")) == {"loads": "w"}
    assert moves(small, old, new, model("w", 40, "waiting")) == {"unloads": "o"}
    assert moves(small, old, new, model("w", 78, "waiting")) == {"unloads": "on"}
    old.is_busy = True
    assert moves(small, old, new, model("w", 40, "waiting")) == {"unloads": "n"}


def test_a_model_in_use_has_its_turn_and_then_takes_no_more_callers():
    busy, waiting = model("b", 60, is_busy=True), model("w", 60, "waiting")
    assert moves(busy, waiting, now_s=10 * TURN_FACTOR - 1) == {}
    assert moves(busy, waiting, now_s=10 * TURN_FACTOR) == {"closes": "b"}
    between_requests = model("b", 60, used_s=5)
    assert moves(between_requests, waiting, now_s=5 + LINGER_S / 2) == {}
    assert moves(between_requests, waiting, now_s=5 + LINGER_S) == {"unloads": "b"}


def test_memory_is_taken_only_once_it_is_free_and_nobody_earlier_needs_it():
    leaving, first = model("l", 60, "unloading"), model("f", 70, "waiting")
    assert moves(leaving, first, model("s", 10, "waiting")) == {"loads": "s"}
    assert moves(leaving, first, model("s", 15, "waiting")) == {}
    assert moves(first, model("s", 70, "waiting")) == {"loads": "f"}


def test_a_model_that_cannot_give_way_holds_up_no_line():
    line = model("a", 60, "waiting"), model("b", 10, "waiting")
    assert moves(model("p", 60, is_pinned=True), *line) == {"loads": "b"}
    updated = model("u", 60, is_pinned=True, is_updated=True)
    assert moves(updated, *line) == {"refusals": "a", "loads": "b"}
