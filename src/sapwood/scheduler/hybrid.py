"""Allocation for a model with window layers or recurrent ones, which cannot resume everywhere.

The tree's own pages stay the spine. A match backs up along it to the deepest place that also has
a state, and the blocks of a window.
"""

from collections.abc import Iterable

from sapwood.protocol.plan import MAX_STORES_PER_CHUNK, Plan
from sapwood.scheduler.allocator import Allocator, CacheHit
from sapwood.scheduler.needs import entries_in_sight
from sapwood.scheduler.points import ResumePoint, ResumePoints
from sapwood.scheduler.radix import RadixCache
from sapwood.scheduler.sequence import Sequence
from sapwood.scheduler.states import RunningStates
from sapwood.scheduler.step import Step
from sapwood.scheduler.trail import Trail
from sapwood.scheduler.windows import WindowBlock, WindowBlocks

# For which a waiting sequence keeps its place in the order, unless its match changes.
_STEPS_PER_ESTIMATE = 16
_MAX_POINTS_PER_CHUNK = MAX_STORES_PER_CHUNK - 1  # one store is the sequence's own state


class HybridAllocator(Allocator):
    def __init__(self, cache: RadixCache, slack: int) -> None:
        super().__init__(cache)
        self.windows = WindowBlocks(cache) if cache.shape.window_pages else None
        self.states = RunningStates() if cache.shape.state_pages else None
        self.points = ResumePoints(cache, self.windows)
        self.points_by_anchor = self.points.by_anchor
        self.trails: dict[Sequence, Trail] = {}
        self._slack = slack
        self._unsettled: dict[Sequence, None] = {}  # those that published in the latest step
        # Of the step being planned: the blocks that it copies, and where its points would let
        # waiting sequences resume.
        self._copied: list[WindowBlock] = []
        self._promised: dict[Sequence, int] = {}
        self._estimates: dict[Sequence, tuple[int, int]] = {}  # tokens matched, and reusable

    def begin_step(self, step: Step) -> None:
        super().begin_step(step)
        step.complete = self._complete
        for sequence in self._unsettled:
            position = self._settle(sequence)
            if self.windows:
                self.windows.advance(sequence, position)
        self._unsettled, self._promised = {}, {}
        if self.states:
            self.states.begin_step()
        if self.cache.step % _STEPS_PER_ESTIMATE == 0:
            self._estimates = {}

    def end_step(self) -> None:
        self.points.unpin_all()
        while self.windows and self._copied:
            self.windows.let_go(self._copied.pop())

    def _complete(self, plan: Plan, step: Step) -> None:
        if self.windows:
            plan.windows = self.windows.tables(step.sequences, step.starts, plan.prefix_groups)
        if self.states:
            num_confirmed = plan.counts.copy()
            if plan.drafts:
                num_confirmed[plan.drafts.chunks] -= plan.drafts.lengths
            plan.states = self.states.tables(step.sequences, num_confirmed)

    def num_reusable(self, sequence: Sequence) -> int:
        num_matched = super().num_reusable(sequence)
        estimate = self._estimates.get(sequence)
        if estimate is None or estimate[0] != num_matched:
            position = self.find(sequence).position_next_step if num_matched else 0
            estimate = self._estimates[sequence] = num_matched, position
        return estimate[1] // self.cache.page_size * self.cache.page_size

    def find(self, sequence: Sequence) -> CacheHit:
        hit = self._at_point(sequence, super().find(sequence).num_matched)
        if self.windows and not self.states:
            return self._among_blocks(self.windows, sequence, hit)
        return hit

    def num_needed(self, sequence: Sequence, hit: CacheHit, max_chunk_tokens: int) -> int:
        shape, num_known = self.cache.shape, len(sequence.tokens)
        num_states = 1 + (hit.point is not None and hit.point not in self.points.pinned)
        num_blocks = 0
        if windows := self.windows:
            num_blocks = min(
                self.pages_for(num_known) - windows.first_entry(hit.position),
                entries_in_sight(shape, min(max_chunk_tokens, num_known - hit.position)),
            )
            behind = windows.behind(sequence, hit.position)
            num_blocks += (hit.source is not None) - sum(each.num_holders > 0 for each in behind)
        num_pages = super().num_needed(sequence, hit, max_chunk_tokens)
        return num_pages + num_blocks * shape.window_pages + num_states * shape.state_pages

    def num_spare(self, num_growing: float) -> int:
        """And the states of the points at their prompts' ends, and at a newcomer's."""
        shape = self.cache.shape
        num_states = self.points.num_guarded + self.cache.shares if num_growing else 0
        return round(num_growing * (1 + shape.window_pages)) + num_states * shape.state_pages

    def admit(self, sequence: Sequence, hit: CacheHit, step: Step, end: int) -> None:
        cache, windows, point = self.cache, self.windows, hit.point
        self._estimates.pop(sequence, None)
        trail = self.trails[sequence] = Trail(sequence, self.points, self._slack)
        trail.begin(hit.position, hit.num_matched, cache.goes_on(sequence, hit.num_matched))
        if not sequence.num_preemptions:
            sequence.num_unresumed = max(
                0, min(hit.num_matched, sequence.prompt_len) - hit.position
            )
        # All that it reads is held before anything is taken, which may evict.
        copied = None
        if point:
            self.points.pin(point)
        if windows:
            windows.open(sequence, hit.position)
            if hit.source:
                copied = point.blocks[-1] if point else windows.by_node[hit.source]
                self._copied.append(windows.hold(copied))
        del sequence.path[hit.position // cache.page_size :]
        super().admit(sequence, hit, step, end)
        if self.states:
            self.states.own[sequence] = cache.take(cache.shape.state_pages)
            self.states.sources[sequence] = point.state if point else None
            trail.want_intervals(hit.position)
        else:
            trail.want_question(cache.shape.window)
        self.grow(sequence, hit.position, end)
        if windows and copied:
            held = windows.held[sequence]
            target = held.blocks[len(sequence.path) - held.first]
            step.copies += zip(copied.pages, target.pages, strict=True)

    def grow(self, sequence: Sequence, start: int, end: int, num_spare: int = 0) -> bool:
        if not (windows := self.windows):
            return super().grow(sequence, start, end, num_spare)
        windows.advance(sequence, start)
        num_entries = self.pages_for(end)
        num_pages = windows.num_missing(sequence, num_entries)
        if not super().grow(sequence, start, end, num_spare + num_pages):
            return False
        windows.grow(sequence, num_entries)
        sequence.capacity = windows.held[sequence].end * self.cache.page_size
        return True

    def reach(self, sequence: Sequence, end: int, waiting: Iterable[Sequence]) -> int:
        """A chunk ends early if it has stored all the states that it can, and more are wanted."""
        start = sequence.num_computed
        may_run_out = end - start >= _MAX_POINTS_PER_CHUNK * self._slack
        if not (may_run_out and self.states and self.cache.shares):
            return end
        trail = self.trails[sequence]
        trail.want_for(waiting, start, end)
        return trail.reach(start, end, _MAX_POINTS_PER_CHUNK)

    def publish(
        self, sequence: Sequence, start: int, end: int, waiting: Iterable[Sequence]
    ) -> None:
        super().publish(sequence, start, end, waiting)
        if self.windows:
            self.windows.publish(sequence)
        if start < sequence.prompt_len or end > start + self.cache.page_size:
            self._unsettled[sequence] = None
            if self.cache.shares:
                self._leave_points(sequence, start, end, waiting)

    def release(self, sequence: Sequence) -> None:
        position = self._settle(sequence)
        self._unsettled.pop(sequence, None)
        trail = self.trails.pop(sequence)
        trail.end()
        state = self.states.own.pop(sequence) if self.states else None
        # A state that has taken in a token which was never committed stands for nothing.
        is_sound = self.cache.shares and not (state and sequence.num_computed > position)
        if is_sound and (point := trail.last_point(position)):
            point.state = state
            self.points.add(sequence, point)
        else:
            self.cache.free_pages += state or ()
        if self.windows:
            self.windows.close(sequence)
        self.cache.release(sequence)

    def _at_point(self, sequence: Sequence, num_matched: int) -> CacheHit:
        """The deepest whose last page can be copied."""
        later = self._promised.get(sequence, 0)
        for point in self.points.along(sequence, num_matched):
            depth, num_tokens = divmod(point.position, self.cache.page_size)
            source, now, next_step = self.cache.match_partial(sequence, point.position, depth)
            if next_step == num_tokens:
                later = max(later, point.position)
            if now == num_tokens:
                return CacheHit(point.position, later, num_matched, source, point)
        return CacheHit(0, later, num_matched, None)

    def _among_blocks(self, windows: WindowBlocks, sequence: Sequence, hit: CacheHit) -> CacheHit:
        """Without states, any token will do whose window is still there, if it is past `hit`."""
        size, depth = self.cache.page_size, len(sequence.path)
        while (depth + 1) * size > hit.position:
            lowest, start = windows.lowest_entry(sequence.path, depth), depth * size
            if windows.first_entry(start + size - 1) >= lowest:
                source, now, next_step = self.cache.match_partial(
                    sequence, sequence.max_cached, depth, windows.by_node
                )
                later = max(hit.position_next_step, start + next_step)
                if windows.first_entry(start + now) >= lowest and start + now > hit.position:
                    return CacheHit(start + now, later, hit.num_matched, source)
                if windows.first_entry(start + next_step) >= lowest:
                    return hit._replace(position_next_step=later)
            depth = lowest - 1
        return hit

    def _leave_points(
        self, sequence: Sequence, start: int, end: int, waiting: Iterable[Sequence]
    ) -> None:
        trail = self.trails[sequence]
        followers = trail.want_for(waiting, start, end)
        if self.states:  # the chunk's end is taken, by the sequence's own state
            due = trail.due(start + 1, end - 1, end)[:_MAX_POINTS_PER_CHUNK]
            trail.pending = [each for each in due if self._give_state(each)]
            stores = [(each.position - start, each.state) for each in trail.pending if each.state]
            self.states.stores[sequence] = stores
        else:
            trail.pending = trail.due(start, end, end)
        for each, num_common in followers.items():
            usable = [point.position for point in trail.pending if point.position <= num_common]
            self._promised[each] = max([self._promised.get(each, 0), *usable])
            self._estimates.pop(each, None)

    def _give_state(self, point: ResumePoint) -> bool:
        if self.cache.num_available >= (num_pages := self.cache.shape.state_pages):
            point.state = self.cache.take(num_pages)
        return point.state is not None

    def _settle(self, sequence: Sequence) -> int:
        """Puts in the tree all that earlier steps have computed of it, and says how much."""
        position = min(sequence.num_computed, len(sequence.tokens))
        self.cache.publish(sequence, position, position)
        if self.windows:
            self.windows.publish(sequence)
        self.trails[sequence].settle()
        return position
