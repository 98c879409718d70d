"""The sequences that wait, and the order in which they are admitted."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from itertools import islice

from sapwood.scheduler.sequence import Sequence

# Only the oldest waiting requests compete on cached prefix, which bounds a step's host time.
QUEUE_WINDOW = 512
# The oldest waiting request goes next once this many others have gone before it.
MAX_OVERTAKES = 64


class Queue:
    """A higher priority always goes first. Within one, none starves."""

    def __init__(self, num_cached: Callable[[Sequence], int] | None) -> None:
        """With `num_cached`, the longest cached prefix goes first, rather than the oldest."""
        self._num_cached = num_cached
        self._by_id: dict[int, Sequence] = {}
        self._lines: dict[int, OrderedDict[Sequence, None]] = {}  # by priority; none is empty
        self._num_overtakes: dict[int, int] = {}  # of each line's oldest

    def __len__(self) -> int:
        return len(self._by_id)

    def __iter__(self) -> Iterator[Sequence]:
        """By priority, and then by age."""
        for priority in sorted(self._lines, reverse=True):
            yield from self._lines[priority]

    def get(self, request_id: int) -> Sequence | None:
        return self._by_id.get(request_id)

    def add(self, sequence: Sequence) -> None:
        """A preempted sequence goes to the front of its line."""
        self._by_id[sequence.request.id] = sequence
        line = self._lines.setdefault(sequence.request.priority, OrderedDict())
        line[sequence] = None
        line.move_to_end(sequence, last=not sequence.num_preemptions)

    def remove(self, sequence: Sequence) -> None:
        del self._by_id[sequence.request.id]
        line = self._lines[sequence.request.priority]
        del line[sequence]
        if not line:
            del self._lines[sequence.request.priority]
            self._num_overtakes.pop(sequence.request.priority, None)

    def admit(self, sequence: Sequence) -> None:
        if not sequence.num_preemptions:
            priority = sequence.request.priority
            is_oldest = sequence is _oldest_unstarted(self._lines[priority])
            self._num_overtakes[priority] = (
                0 if is_oldest else self._num_overtakes.get(priority, 0) + 1
            )
        self.remove(sequence)

    def candidates(self) -> Iterator[Sequence]:
        """The caller admits each before it takes the next, or else passes it over for this step."""
        for priority in sorted(self._lines, reverse=True):
            line = self._lines[priority]
            window = list(islice(line, QUEUE_WINDOW))
            if num_cached := self._num_cached:
                window.sort(key=lambda each: (not each.num_preemptions, -num_cached(each)))
            for sequence in window:
                is_due = self._num_overtakes.get(priority, 0) >= MAX_OVERTAKES
                if is_due and not sequence.num_preemptions:
                    yield (oldest := _oldest_unstarted(line))
                    if oldest.row < 0 and not oldest.request.adapter:
                        return  # it waits for a page of this step, and nobody else may pass it
                    if oldest.row < 0 and sequence.request.adapter:
                        continue  # or for a slot, which only the base model cannot keep from it
                if sequence.row < 0:
                    yield sequence
            if line:
                return


def _oldest_unstarted(line: OrderedDict[Sequence, None]) -> Sequence:
    return next(each for each in line if not each.num_preemptions)
