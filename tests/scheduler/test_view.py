"""Views of a cache that real scheduling has filled, against the plain set of its prefixes."""

import random
from array import array

import msgspec
import pytest

from sapwood.protocol.request import Request
from sapwood.protocol.view import Query
from sapwood.scheduler import view
from sapwood.scheduler.sequence import Sequence
from sapwood.scheduler.view import view_cache
from tests.scheduler.simulator import VOCAB, Simulator


def request(tokens, salt=""):
    return Request(0, array("i", tokens).tobytes(), 0, cache_salt=salt)


def look(simulator, **query):
    sent = msgspec.msgpack.decode(msgspec.msgpack.encode(Query(**query)))
    return view_cache(simulator.scheduler.allocator, Sequence, sent)


def prefixes(node, before=()):
    found = set()
    for child in node.children.values():
        tokens = (*before, *array("i", child.key[32:]))
        found |= {tokens[:end] for end in range(len(before) + 1, len(tokens) + 1)}
        found |= prefixes(child, tokens)
    return found


def paths(branches):
    """Each branch's tokens from the root, given that the quotes are whole."""
    found = []
    for branch in branches:
        above = () if branch.parent is None else found[branch.parent]
        assert (branch.start, branch.num_tokens) == (len(above), len(branch.quote))
        found.append((*above, *branch.quote))
    return found


@pytest.mark.parametrize("seed", range(8))
def test_a_view_is_the_tree_of_cached_tokens(seed):
    rng, simulator = random.Random(seed), Simulator(num_pages=40, page_size=1 + seed % 4 * 2)
    prompts, ids = [[0]], {}
    for _ in range(40):
        base = rng.choice(prompts)[: rng.randrange(12)]
        prompts.append(prompt := base + rng.choices(range(VOCAB), k=rng.randint(1, 6)))
        simulator.add(prompt, rng.randrange(4))
        simulator.step()
        followed = tuple(rng.choice(prompts))
        position = rng.randrange(len(followed))
        seen = look(simulator, quotes_all=True, followed=request(followed), num_cached=position)
        simulator.audit()

        cached, ends = prefixes(simulator.cache.root), paths(seen.branches)
        drawn = [
            path[: branch.start + 1 + place]
            for branch, path in zip(seen.branches, ends, strict=True)
            for place in range(branch.num_tokens)
        ]
        assert sorted(drawn) == sorted(cached)
        parents = [branch.parent for branch in seen.branches]
        assert all(parents.count(place) != 1 for place in range(len(parents)))
        for branch, path in zip(seen.branches, ends, strict=True):
            assert ids.setdefault(branch.id, branch.quote[0]) == branch.quote[0]
            num_common = sum(path[:end] == followed[:end] for end in range(1, len(path) + 1))
            assert branch.num_followed == max(0, num_common - branch.start)
        assert len({branch.id for branch in seen.branches}) == len(seen.branches)

        before = followed[:position]
        rivals = {each for each in cached if each[:-1] == before} - {followed[: position + 1]}
        assert seen.num_rivals == len(rivals)
        assert (*before, *seen.rival) in cached if rivals else seen.rival is None


def test_only_the_viewers_own_namespace_is_quoted():
    simulator = Simulator()
    for salt in ("mine", "theirs"):
        for last in (2, 3):
            simulator.add([1, 1, last, 0], 0, cache_salt=salt)
    simulator.drain()

    for salt, rival in (("mine", [3, 0]), ("theirs", None)):
        followed = request([1, 1, 2, 0], salt)
        seen = look(simulator, own=request([0], "mine"), followed=followed, num_cached=2)
        quotes = [branch.quote for branch in seen.branches]
        assert sorted(filter(None, quotes)) == [[1, 1], [2, 0], [3, 0]] and len(quotes) == 6
        assert (seen.num_rivals, seen.rival) == (1, rival)
    assert not any(branch.quote for branch in look(simulator).branches)


def test_a_large_tree_is_cut_but_keeps_the_followed_prompt():
    simulator = Simulator(num_pages=2000)
    prompts = [[a, b, 0] for a in range(30) for b in range(30)]
    for prompt in prompts:
        simulator.add(prompt, 0)
    simulator.audit = lambda: None  # it walks the whole tree
    simulator.drain()

    for followed in (prompts[0], prompts[-1]):
        seen = look(simulator, followed=request(followed))
        assert len(seen.branches) <= view.MAX_BRANCHES
        assert seen.num_left_out == seen.branches[0].num_left_out == 30 - view.MAX_FORK_WIDTH
        assert sum(branch.num_followed for branch in seen.branches) == len(followed)


@pytest.mark.parametrize("page_size", [1, 3, 8])
def test_each_resume_point_is_on_the_branch_that_it_follows(page_size):
    rng = random.Random(page_size)
    simulator = Simulator(2000, page_size, keeps=(0, 0, 2), resume_slack=2)
    prompts = [[0]]
    for _ in range(20):
        base = rng.choice(prompts)[: rng.randrange(16)]
        prompts.append(base + rng.choices(range(VOCAB), k=rng.randint(1, 6)))
        simulator.add(prompts[-1], rng.randrange(4))
        simulator.drain()

    def tokens_to(node):
        return (*tokens_to(node.parent), *array("i", node.key[32:])) if node.parent else ()

    by_anchor = simulator.scheduler.allocator.points_by_anchor
    kept = [
        (*tokens_to(p.anchor), *array("i", p.key[32:]))
        for ps in by_anchor.values()
        for p in ps.values()
    ]
    branches = look(simulator, quotes_all=True).branches
    drawn = [
        path[:position]
        for branch, path in zip(branches, paths(branches), strict=True)
        for position in branch.resume_points
        if branch.start < position <= len(path)
    ]
    assert sorted(drawn) == sorted(kept) and len(kept) > 20
