import random
from array import array
from itertools import count

import pytest

from sapwood.protocol.plan import MAX_GROUPS_PER_CHUNK, PrefixGroup
from sapwood.scheduler.prefix_groups import find_prefix_groups
from tests.scheduler.simulator import Simulator


def test_each_level_of_a_tree_is_one_group():
    tables = {
        index: array("i", [*range(32), *range(100 * (1 + index // 2), 100 * (1 + index // 2) + 16)])
        for index in range(4)
    }
    assert sorted(find_prefix_groups(tables, 64)) == [
        PrefixGroup([0, 1], 32, 48),
        PrefixGroup([0, 1, 2, 3], 0, 32),
        PrefixGroup([2, 3], 32, 48),
    ]


def test_a_run_too_short_to_pay_joins_the_groups_below_it():
    tables = {
        index: array("i", [0, *range(100 * (1 + index // 2), 100 * (1 + index // 2) + 20)])
        for index in range(4)
    }
    assert sorted(find_prefix_groups(tables, 64)) == [
        PrefixGroup([0, 1], 0, 21),
        PrefixGroup([2, 3], 0, 21),
    ]


@pytest.mark.parametrize("seed", range(30))
def test_groups_of_a_random_forest_are_shared_bounded_and_without_gaps(seed):
    rng, pages, tables = random.Random(seed), count(), [array("i")]
    for _ in range(60):
        stem = rng.choice(tables[-5:])
        fresh = [next(pages) for _ in range(rng.randint(0, 20))]
        tables.append(stem[: rng.randint(len(stem) * 3 // 4, len(stem))] + array("i", fresh))
    covered, depth = [0] * len(tables), [0] * len(tables)
    groups = find_prefix_groups(dict(enumerate(tables)), 64)
    assert groups
    for members, first, end in groups:
        for member in members:
            assert covered[member] == first < end <= len(tables[member])
            assert tables[member][:end] == tables[members[0]][:end]
            covered[member] = end
            depth[member] += 1
    assert max(depth) <= MAX_GROUPS_PER_CHUNK


def test_decoding_sequences_are_grouped_by_their_prompt():
    sim = Simulator(page_size=64, token_budget=1000)
    for index in range(4):
        sim.add([1] * 400 + [index], 3)
    sim.drain()
    assert PrefixGroup([0, 1, 2, 3], 0, 6) in [
        group for plan in sim.plans for group in plan.prefix_groups
    ]
