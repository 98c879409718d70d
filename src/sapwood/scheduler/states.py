"""The recurrent layers' states: one for each running sequence, and the step's other ones."""

from __future__ import annotations

from array import array

import numpy as np

from sapwood.protocol.plan import NO_STATE, Ints, StateTables
from sapwood.scheduler.sequence import Sequence


class RunningStates:
    """A sequence's own state can always go on from `num_computed` tokens."""

    def __init__(self) -> None:
        self.own: dict[Sequence, array[int]] = {}
        # In the step being planned: what newcomers start from, and where else chunks store, each
        # after a number of its tokens.
        self.sources: dict[Sequence, array[int] | None] = {}
        self.stores: dict[Sequence, list[tuple[int, array[int]]]] = {}

    def begin_step(self) -> None:
        self.sources, self.stores = {}, {}

    def tables(self, sequences: list[Sequence], num_confirmed: Ints) -> StateTables:
        """A chunk's own state has the chunk's row, and its draft stays pending there."""
        states = [self.own[each] for each in sequences]
        sources = np.arange(len(states), dtype=np.int32)
        stores = np.array([sources, num_confirmed, sources], np.int32).T
        others = []
        for chunk, sequence in enumerate(sequences if self.sources or self.stores else ()):
            if sequence in self.sources:
                source = self.sources[sequence]
                sources[chunk] = len(states) if source else NO_STATE
                states += [source] if source else []
            for count, state in self.stores.get(sequence, ()):
                others.append((chunk, count, len(states)))
                states.append(state)
        if others:
            stores = np.concatenate([stores, others], dtype=np.int32)
            stores = stores[np.lexsort((stores[:, 1], stores[:, 0]))]
        pages = np.frombuffer(bytearray().join(states), np.int32).reshape(len(states), -1)
        return StateTables(pages, sources, np.ascontiguousarray(stores))
