"""A pretend pool, in which every slot remembers the prefix that it stands for, and as what."""

import zlib
from collections import Counter

import numpy as np

from sapwood.protocol.plan import MAX_GROUPS_PER_CHUNK, MAX_STORES_PER_CHUNK, NO_STATE

_WEIGHTS = np.random.default_rng(0).integers(1 << 62, size=1 << 16)
# Added to a prefix's digest, along with a page's place in its block or state.
_FULL, _WINDOW, _STATE = 0, 1 << 20, 1 << 21


def digests(salt, tokens):
    """[tokens] of each prefix"""
    return (_WEIGHTS[: len(tokens)] * (np.array(tokens) * 2 + 1)).cumsum() + zlib.crc32(
        salt.encode()
    )


class PretendPool:
    def __init__(self, num_pages, shape):
        self.shape = shape
        self.slots = np.zeros((num_pages, shape.page_size), np.int64)

    def run(self, plan, prefixes):
        """`prefixes` has each chunk's digests, from position 0 to its end.

        Layers of different kinds take turns, so nothing may depend on which is written first.
        """
        for source, target in plan.copies:
            self.slots[target] = self.slots[source]
        kinds = [(plan, _FULL, None)]
        assert (plan.windows is not None) == bool(self.shape.window_pages)
        assert (plan.states is not None) == bool(self.shape.state_pages)
        if plan.windows:
            kinds.append((plan.windowed, _WINDOW, self.shape.window))
        fresh = np.concatenate([p[start:] for p, start in zip(prefixes, plan.starts, strict=True)])
        self._read_states(plan, prefixes)
        for view, kind, _ in kinds:
            assert len(set(view.kv_slots.ravel().tolist())) == view.kv_slots.size
            self.slots.ravel()[view.kv_slots] = fresh + kind + np.arange(view.table_width)[:, None]
        self._read_states(plan, prefixes)
        self._store_states(plan, prefixes)
        for view, kind, window in kinds:
            self._attend(view, prefixes, kind, window)

    def _attend(self, plan, prefixes, kind, window):
        """Reads every key as a kernel does: in a group if it is in one, else by its own table."""
        size, columns = plan.page_size, np.arange(plan.table_width)[:, None]
        groups = [[] for _ in prefixes]
        for group in plan.prefix_groups:
            for chunk in group.members:
                groups[chunk].append(group)
        for chunk, wanted in enumerate(prefixes):
            first = max(0, plan.starts[chunk] - window + 1) if window else 0
            positions = np.arange(first, len(wanted))
            entries = positions // size
            offsets = np.full(len(positions), plan.table_offsets[chunk])
            readings, covered = [offsets], None
            for members, first_page, end_page in groups[chunk]:
                assert first_page <= first // size if covered is None else first_page == covered
                assert first // size < (covered := end_page) <= plan.starts[chunk] // size
                is_inside = (first_page <= entries) & (entries < end_page)
                readings.append(np.where(is_inside, plan.table_offsets[members[0]], offsets))
            assert len(groups[chunk]) <= MAX_GROUPS_PER_CHUNK
            for each in readings:
                places = each + entries * plan.table_width + columns
                assert places.min() >= 0
                found = self.slots[plan.pages[places], positions % size]
                assert (found == wanted[first:] + kind + columns).all()

    def _state(self, digest):
        return digest + _STATE + np.arange(self.shape.state_pages)[:, None]

    def _read_states(self, plan, prefixes):
        for chunk, source in enumerate(plan.states.sources if plan.states else ()):
            start = plan.starts[chunk]
            assert (source == NO_STATE) == (start == 0)
            if start:
                found = self.slots[plan.states.pages[source]]
                assert (found == self._state(prefixes[chunk][start - 1])).all()

    def _store_states(self, plan, prefixes):
        if not plan.states:
            return
        pages, sources, stores = plan.states
        places = [(chunk, count) for chunk, count, _ in stores.tolist()]
        assert places == sorted(set(places))
        assert max(Counter(stores[:, 0].tolist()).values()) <= MAX_STORES_PER_CHUNK
        writers = {}
        for chunk, count, row in stores.tolist():
            assert 0 < count <= plan.counts[chunk]
            assert writers.keys().isdisjoint(pages[row].tolist())
            writers |= dict.fromkeys(pages[row].tolist(), chunk)
            self.slots[pages[row]] = self._state(prefixes[chunk][plan.starts[chunk] + count - 1])
        for chunk, source in enumerate(sources):
            read = () if source == NO_STATE else pages[source].tolist()
            assert all(writers.get(page, chunk) == chunk for page in read)
