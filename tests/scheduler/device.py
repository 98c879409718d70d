"""A pretend pool, in which every slot remembers the prefix that it stands for, and as what."""

import zlib
from collections import Counter

import numpy as np

from sapwood.protocol.plan import (
    MAX_GROUPS_PER_CHUNK,
    MAX_PENDING_TOKENS,
    MAX_STORES_PER_CHUNK,
    NO_STATE,
)

_WEIGHTS, _LENGTHS = np.random.default_rng(0).integers(1 << 62, size=(2, 1 << 16))
# Added to a prefix's digest, along with a page's place in its block or state.
_FULL, _WINDOW, _STATE = 0, 1 << 20, 1 << 21


def digests(salt, tokens):
    """[tokens] of each prefix"""
    weighted = _WEIGHTS[: len(tokens)] * np.frombuffer(tokens, np.int32)
    return weighted.cumsum() + _LENGTHS[: len(tokens)] + zlib.crc32(salt.encode())


class PretendPool:
    def __init__(self, num_pages, shape):
        self.shape = shape
        self.slots = np.zeros((num_pages, shape.page_size), np.int64)
        # A state with pending tokens has a digest of its own, and stands for any of these.
        self._prefixes_of = {}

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
            self._check_fresh(view, window)

    def _check_fresh(self, plan, window):
        """Keys that other chunks of the step write are a chunk's latest, and end a page."""
        size, width, is_fresh = plan.page_size, plan.table_width, np.zeros_like(self.slots, bool)
        is_fresh.ravel()[plan.kv_slots] = True
        for offset, start in zip(plan.table_offsets.tolist(), plan.starts.tolist(), strict=True):
            positions = np.arange(max(0, start - window + 1) if window else 0, start)
            fresh = is_fresh[plan.pages[offset + positions // size * width], positions % size]
            assert not fresh.any() or (start % size == 0 and fresh[fresh.argmax() :].all())

    def _attend(self, plan, prefixes, kind, window):
        """Reads every key by its chunk's own table, and by that of any group that it is in."""
        size, covered = plan.page_size, {}
        firsts = [max(0, start - window + 1) if window else 0 for start in plan.starts.tolist()]
        for chunk, (first, wanted) in enumerate(zip(firsts, prefixes, strict=True)):
            self._read(plan, chunk, first, wanted[first:] + kind)
        for members, first_page, end_page in plan.prefix_groups:
            for chunk in members:
                ends, seen = covered.setdefault(chunk, []), firsts[chunk] // size
                assert first_page == ends[-1] if ends else first_page <= seen
                may_have_left = plan.max_shifts is not None and plan.max_shifts[chunk]
                assert (seen < end_page or may_have_left) and end_page <= plan.starts[chunk] // size
                ends.append(end_page)
                assert len(ends) <= MAX_GROUPS_PER_CHUNK
                first = max(firsts[chunk], first_page * size)
                self._read(plan, members[0], first, prefixes[chunk][first : end_page * size] + kind)

    def _read(self, plan, chunk, first, wanted):
        (entry, skipped), width = divmod(first, plan.page_size), plan.table_width
        start = int(plan.table_offsets[chunk]) + entry * width
        end = start + -(-(skipped + len(wanted)) // plan.page_size) * width
        assert start >= 0
        for column in range(width):
            found = self.slots.take(plan.pages[start + column : end : width], 0).ravel()
            assert found[skipped : skipped + len(wanted)].tobytes() == (wanted + column).tobytes()

    def _state(self, digest):
        return digest + _STATE + np.arange(self.shape.state_pages)[:, None]

    def _read_states(self, plan, prefixes):
        for chunk, source in enumerate(plan.states.sources if plan.states else ()):
            start = plan.starts[chunk]
            assert (source == NO_STATE) == (start == 0)
            if start:
                found = self.slots[plan.states.pages[source]]
                digest = found[0, 0] - _STATE
                assert (found == self._state(digest)).all()
                assert prefixes[chunk][start - 1] in self._prefixes_of.get(digest, [digest])

    def _store_states(self, plan, prefixes):
        if not plan.states:
            return
        pages, sources, stores = plan.states
        places = [(chunk, count) for chunk, count, _ in stores.tolist()]
        assert places == sorted(set(places))
        assert max(Counter(stores[:, 0].tolist()).values()) <= MAX_STORES_PER_CHUNK
        writers, lasts = {}, dict(places)
        for chunk, count, row in stores.tolist():
            assert 0 < count <= plan.counts[chunk]
            assert writers.keys().isdisjoint(pages[row].tolist())
            writers |= dict.fromkeys(pages[row].tolist(), chunk)
            digest, *pending = held = prefixes[chunk][plan.starts[chunk] + count - 1 :]
            if pending and count == lasts[chunk]:
                assert len(pending) <= MAX_PENDING_TOKENS
                self._prefixes_of[digest := zlib.crc32(held) ^ digest] = held.tolist()
            self.slots[pages[row]] = self._state(digest)
        for chunk, source in enumerate(sources):
            read = () if source == NO_STATE else pages[source].tolist()
            assert all(writers.get(page, chunk) == chunk for page in read)
