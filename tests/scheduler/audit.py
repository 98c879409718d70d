"""Checks a scheduler's books between two steps. It may be a real worker's."""

from collections import Counter

from sapwood.scheduler.hybrid import HybridAllocator


def audit(scheduler):
    """Every page is in exactly one place, and every count is the true one."""
    cache, holders, private = scheduler.cache, Counter(), []
    running = list(scheduler.running.values())
    landings = (
        [each.landing for each in scheduler.tiers.fetcher.loads.values()] if scheduler.tiers else []
    )
    for sequence in *running, *(each.table for each in landings):
        held = sequence.path + ([sequence.tail] if sequence.tail else [])
        assert [node.page for node in held] == list(sequence.pages[: len(held)])
        holders.update(held)
        private += sequence.pages[len(held) :]
    assert not any(sequence.pages for sequence in scheduler.waiting)
    nodes = [cache.root]
    for node in nodes:
        assert node.child_keys == sorted(node.children)
        nodes += node.children.values()
    del nodes[0]
    pages = [node.page for node in nodes] + private + cache.free_pages
    if isinstance(scheduler.allocator, HybridAllocator):
        pages += _beside_the_spine(scheduler.allocator, running, landings, {cache.root, *nodes})
    assert sorted(pages) == list(range(cache.num_pages))
    assert all(node.num_holders == holders[node] for node in nodes)
    age = {node: index for index, node in enumerate(cache.evictable)}
    assert set(age) == {node for node in nodes if not node.num_holders}
    assert all(age[node] < age.get(node.parent, len(age)) for node in age)
    rows = [sequence.row for sequence in running]
    assert len(set(rows)) == len(rows) <= scheduler.policy.max_running


def _beside_the_spine(allocator, running, landings, nodes):
    """The pages of all states and window blocks."""
    shape, leftovers = allocator.cache.shape, allocator.cache.leftovers
    assert set(allocator.trails) == set(running) and not allocator.points.pinned
    points = []
    for anchor, here in allocator.points.by_anchor.items():
        assert anchor in nodes and here
        assert all((point.anchor, point.key) == (anchor, key) for key, point in here.items())
        points += here.values()
    assert allocator.points.num_guarded == sum(point.is_guarded for point in points)
    assert allocator.points.num_guarded <= len(running)
    states, blocks, unheld, spare = [], set(), set(), set()
    if allocator.states:
        assert set(allocator.states.own) == set(running)
        pending = [point for trail in allocator.trails.values() for point in trail.pending]
        states = [*allocator.states.own.values(), *(point.state for point in points + pending)]
        states += [each.state for each in landings]
        assert all(len(state) == shape.state_pages for state in states)
    if allocator.windows:
        holders = _holders_of_blocks(allocator.windows, running, landings)
        claims = Counter(block for point in points for block in point.blocks)
        by_node = allocator.windows.by_node
        assert all(node in nodes and block.node is node for node, block in by_node.items())
        blocks = {*holders, *claims, *by_node.values()}
        for block in blocks:
            assert (block.num_holders, block.num_claims) == (holders[block], claims[block])
            assert block.node is None or by_node[block.node] is block
            assert len(block.pages) == shape.window_pages
        unheld = blocks - set(holders)
        spare = unheld - set(claims)
    assert len(leftovers) == len(points) + len(spare)
    assert all(each in leftovers for each in (*points, *spare))
    assert leftovers.num_pages == len(points) * shape.state_pages + len(unheld) * shape.window_pages
    return [page for each in (*states, *(block.pages for block in blocks)) for page in each]


def _holders_of_blocks(windows, running, landings):
    assert set(windows.held) == {*running, *(each.table for each in landings)}
    holders = Counter()
    for sequence, held in windows.held.items():
        holders.update(held.blocks)
        assert list(held.pages) == [page for block in held.blocks for page in block.pages]
        for node, block in zip(sequence.path[held.first :], held.blocks, strict=False):
            assert block.node is node or sequence not in running
    return holders
