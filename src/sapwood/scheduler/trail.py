"""Where a running sequence leaves resume points: at the tokens where traffic forks."""

from collections.abc import Iterable
from itertools import islice

import numpy as np

from sapwood.scheduler.points import PointKind, ResumePoint, ResumePoints
from sapwood.scheduler.queue import QUEUE_WINDOW
from sapwood.scheduler.sequence import Sequence

_SLACKS_PER_INTERVAL = 64
_SLACKS_PER_QUESTION = 8


class Trail:
    """A point serves every place up to `slack` tokens after it.

    A prompt's last point is that far before its end, and so before any opening of the reply that
    a template writes otherwise in the next turn. That turn recomputes at most twice the slack.
    """

    def __init__(self, sequence: Sequence, points: ResumePoints, slack: int) -> None:
        self.pending: list[ResumePoint] = []  # of the latest step, so not yet in the tree
        self._sequence = sequence
        self._points = points
        self._slack = slack
        self._own: list[ResumePoint] = []  # in order: the one that it came by, and those it made
        self._guarded: ResumePoint | None = None
        self._common: dict[int, int] = {}  # tokens that waiting requests could use, by their ids
        self._turn = 0
        self._shared = 0  # the position of the last fork
        self._wanted = dict.fromkeys(sequence.request.resume_hints, PointKind.HINT)
        end = sequence.prompt_len
        self._wanted[end if end in self._wanted else end - slack] = PointKind.PROMPT_END

    def begin(self, position: int, num_matched: int, is_fork: bool) -> None:
        """It resumes at `position`, though the tree has `num_matched` of its tokens."""
        points, is_new = self._points, not self._sequence.num_preemptions
        found = list(points.along(self._sequence, position))
        self._shared = next((each.position for each in found if each.kind == PointKind.FORK), 0)
        for point in filter(self._is_hinted, found):
            points.renew(point, PointKind.HINT)
        if found and position - (used := found[0]).position <= self._slack:
            self._own.append(used)
            self._turn = used.turn
            if is_new:
                used.num_uses += 1
                kind = PointKind.FORK if used.num_uses > 1 else PointKind.PROMPT_END
                points.renew(used, kind, used.position - self._shared)
                self._turn = 0 if used.kind == PointKind.FORK else used.turn + 1
            elif used.kind == PointKind.PREEMPTED:
                points.demote(used, PointKind.PASSED)
        if is_new and num_matched - self._last_position > self._slack:
            if is_fork:
                self._want_before(num_matched)
            self._want(num_matched, PointKind.FORK if is_fork else PointKind.HINT)

    def want_intervals(self, start: int) -> None:
        interval = self._slack * _SLACKS_PER_INTERVAL
        for position in range(
            (start // interval + 1) * interval, self._sequence.prompt_len, interval
        ):
            self._want(position, PointKind.INTERVAL)

    def want_question(self, window: int) -> None:
        """For another question on the same text, in a model without states.

        This point's window overlaps that of the prompt's end. So it costs few blocks, and the two
        serve every token between them.
        """
        distance = min(window, self._slack * _SLACKS_PER_QUESTION)
        self._want(self._sequence.prompt_len - self._slack - distance, PointKind.HINT)

    def want_for(self, waiting: Iterable[Sequence], start: int, end: int) -> dict[Sequence, int]:
        """Wants points where waiting sequences part from it within this chunk.

        Returns those that could resume there, and how many of its tokens each could use.
        """
        probe = max(start, self._last_position + self._slack)
        if probe >= end:
            return {}
        token, followers = self._sequence.tokens[probe], {}
        for each in islice(waiting, QUEUE_WINDOW):
            may_follow = len(each.tokens) > probe and each.tokens[probe] == token
            if may_follow and (num_common := self._num_common(each)) > probe:
                followers[each] = num_common
        if forks := [each for each in followers.values() if each <= end]:
            self._want_before(min(forks))
        for fork in forks:
            self._want(fork, PointKind.FORK)
        return followers

    def reach(self, start: int, end: int, max_points: int) -> int:
        """How far towards `end` a chunk may go, to be `due` no more points, but for intervals."""
        before, needed = self._last_position, set[int]()
        for place in sorted(each for each in self._wanted if start < each <= end + 1):
            if place - before > self._slack:
                before = place
            if before > start and self._wanted[place] != PointKind.INTERVAL:
                if len(needed) == max_points and before not in needed:
                    return min(end, max(needed) + 1)
                needed.add(before)
        return end

    def due(self, first: int, last: int, end: int) -> list[ResumePoint]:
        """New points from `first` to `last`, for a chunk that ends at `end`; likeliest first."""
        fresh: list[ResumePoint] = []
        # The next chunk could not store before its first token, nor after it if it is the last.
        for place in sorted(each for each in self._wanted if each <= end + 1):
            if (position := min(place, last)) < first <= place:
                continue  # a chunk of one token has no room for it
            kind = self._wanted.pop(place)
            before = fresh[-1].position if fresh else self._last_position
            is_exact = place == self._sequence.prompt_len and kind == PointKind.PROMPT_END
            if position > before and (is_exact or place - before > self._slack):
                if position >= first:
                    fresh.append(self._new(position, kind))
            elif 0 < before <= place:
                self._points.renew((fresh or self._own)[-1], kind)
        return sorted(
            fresh, key=lambda each: (max(each.kind, PointKind.PROMPT_END), -each.position)
        )

    def settle(self) -> None:
        """Puts the latest step's points in the tree, where the sequence has published them."""
        for point in sorted(self.pending, key=lambda each: each.position):
            self._own.append(kept := self._points.add(self._sequence, point))
            if point.kind == PointKind.PROMPT_END and self._points.guard(kept):
                self._guarded = kept
            if point.kind == PointKind.PROMPT_END and self._turn:
                self._pass_earlier(point)
        self.pending = []

    def end(self) -> None:
        """Its points age from now on, as its pages do."""
        for point in self._own:
            self._points.renew(point, point.kind)
        if self._guarded:
            self._points.unguard(self._guarded)

    def last_point(self, position: int) -> ResumePoint | None:
        """For where the sequence stops, unless that would save too little."""
        sequence, num_saved = self._sequence, position - self._last_position
        if num_saved < max(1, self._slack // 2):
            return None
        if not sequence.finished:
            return self._new(position, PointKind.PREEMPTED)
        return ResumePoint(position, PointKind.REPLY_END, num_saved, self._turn)

    @property
    def _last_position(self) -> int:
        while self._own and self._own[-1].anchor is None:  # evicted
            self._own.pop()
        return self._own[-1].position if self._own else 0

    def _want(self, position: int, kind: PointKind) -> None:
        self._wanted[position] = min(kind, self._wanted.get(position, kind))

    def _want_before(self, fork: int) -> None:
        """Two prompts may go on alike for a few words after their prefix, and a third not."""
        if not any(0 <= fork - place <= self._slack for place in self._wanted):
            self._want(fork - self._slack - 1, PointKind.HINT)

    def _num_common(self, other: Sequence) -> int:
        own, request_id = self._sequence, other.request.id
        if request_id not in self._common and other.namespace == own.namespace:
            limit = min(len(own.tokens), other.max_cached)
            ours, theirs = (np.frombuffer(each.tokens, np.int32, limit) for each in (own, other))
            self._common[request_id] = int(np.append(ours != theirs, True).argmax())
        return self._common.get(request_id, 0)

    def _new(self, position: int, kind: PointKind) -> ResumePoint:
        point = ResumePoint(position, kind, max(1, position - self._shared), self._turn)
        if kind == PointKind.FORK:
            self._shared = position
        return point

    def _is_hinted(self, point: ResumePoint) -> bool:
        hints = self._sequence.request.resume_hints
        return any(0 <= hint - point.position <= self._slack for hint in hints)

    def _pass_earlier(self, latest: ResumePoint) -> None:
        """A second request may be a first one's sibling. By the third, it is a conversation."""
        kind = PointKind.PASSED if self._turn > 1 else PointKind.HINT
        for point in self._points.along(self._sequence, latest.position - 1):
            if point.kind != PointKind.FORK:
                self._points.demote(point, PointKind.HINT if self._is_hinted(point) else kind)
