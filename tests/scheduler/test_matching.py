"""A match is the longest run of cached pages, whatever was matched or evicted before it."""

import random
from array import array

from sapwood.protocol.plan import CacheShape
from sapwood.scheduler.radix import BlockTable, RadixCache

PAGE = 2


def walked(cache, table, max_tokens):
    path = [cache.root]
    for start in range(0, max_tokens - PAGE + 1, PAGE):
        if not (child := path[-1].children.get(table.key(start, start + PAGE))):
            break
        path.append(child)
    return path[1:]


def test_a_match_is_what_a_walk_from_the_root_finds():
    rng, cache, running = random.Random(0), RadixCache(40, CacheShape(PAGE)), []
    for _ in range(3000):
        tokens = array("i", rng.choices([0, 1], [9, 1], k=rng.randint(1, 16)))
        table, limit = BlockTable(tokens, rng.choice([b"", b"salted"])), rng.randint(0, len(tokens))
        assert cache.match(table, limit) == PAGE * len(table.path)
        assert table.path == walked(cache, table, limit)
        assert table.num_held_pages() == sum(node.num_holders > 0 for node in table.path)
        if rng.random() < 0.5:
            cache.acquire(table, None, -(-len(tokens) // PAGE))
            cache.publish(table, len(tokens), len(tokens))
            running.append(table)
        while len(running) > rng.randrange(4):
            cache.release(running.pop(rng.randrange(len(running))))
        if rng.random() < 0.05:
            cache.flush()
