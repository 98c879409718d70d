"""Holds requests to their grammars: a mask before each sample, and the forced tokens after it."""

import os
import time
from collections import Counter, defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from copy import copy
from functools import cached_property, lru_cache
from itertools import takewhile
from typing import NamedTuple

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask, fill_next_token_bitmask_par
from numpy.typing import NDArray

from sapwood.grammar.checking import ValueChecks
from sapwood.grammar.matchers import TOO_SLOW, load_tokenizer, new_matcher, problem_of
from sapwood.protocol.messages import FinishReason, Vocabulary
from sapwood.scheduler.sequence import Sequence

Masks = NDArray[np.int32]  # [rows, words]: bit i of a row is set if token i is allowed

MAX_COMPILED = 256
# Every request waits for a step's masks. Each may take this long, or run up this debt.
ALLOWANCE_S = 0.005
MAX_DEBT_S = 0.5

_MIN_PARALLEL_ROWS = 16
_NUM_THREADS = min(16, max(2, (os.cpu_count() or 1) * 3 // 4))
_NUM_LEXERS = 4 * _NUM_THREADS  # of a crowded grammar: with fewer, threads meet at their locks
_SLOW_BATCH_S = 0.05
_WARY_STEPS = 3


class Advance(NamedTuple):
    token_ids: list[int]
    finish: FinishReason | None = None
    problem: str | None = None  # under "refused"


class CompiledGrammar(NamedTuple):
    """Copies of its matcher share one lexer: what it has learnt, its limits, and its lock."""

    matcher: LLMatcher  # at the start. Only ever copied.
    opening: Advance  # what the grammar forces before any sample
    checks: ValueChecks


class _GrammarState:
    __slots__ = ("checks", "debt_s", "lexer_id", "matcher", "problem")

    def __init__(self, compiled: CompiledGrammar) -> None:
        self.matcher = compiled.matcher.deep_copy()
        self.checks = copy(compiled.checks)
        self.lexer_id = id(compiled)
        self.debt_s = 0.0
        self.problem: str | None = None

    def charge(self, spent_s: float) -> None:
        self.debt_s = max(0.0, self.debt_s + spent_s - ALLOWANCE_S)
        if self.debt_s > MAX_DEBT_S:
            self.problem = TOO_SLOW


class GrammarManager:
    def __init__(self, vocab_size: int, *, jumps: bool) -> None:
        self._vocab_size = vocab_size
        self._jumps = jumps
        self._compiler = ThreadPoolExecutor(2, "sapwood-grammar")
        self._loading: Future[LLTokenizer] = Future()
        self._compile = lru_cache(MAX_COMPILED)(self._start_compiling)
        # By request id. A request gets a matcher only once it runs, and keeps it if preempted.
        self._compiled: dict[int, tuple[str, Future[CompiledGrammar]]] = {}
        self._states: dict[int, _GrammarState] = {}
        self._num_users: Counter[str] = Counter()  # of each grammar
        self._num_wary_steps = 0

    @property
    def num_mask_words(self) -> int:
        return -(-self._tokenizer.vocab_size // 32)

    def learn(self, vocabulary: Vocabulary) -> None:
        self._loading = self._compiler.submit(load_tokenizer, vocabulary)

    def prepare(self, sequence: Sequence) -> Future[CompiledGrammar]:
        """The sequence may run once this is done, and `opening` has been applied."""
        request_id, grammar = sequence.request.id, sequence.request.grammar
        self._num_users[grammar] += 1
        # A grammar in wide use is compiled many times over, or all threads would wait on its lock.
        is_crowded = self._num_users[grammar] > _MIN_PARALLEL_ROWS
        future = self._compile(grammar, request_id % _NUM_LEXERS if is_crowded else 0)
        self._compiled[request_id] = grammar, future
        return future

    def opening(self, sequence: Sequence) -> Advance:
        opening = self._compiled[sequence.request.id][1].result().opening
        return opening if opening.problem or self._may_jump(sequence) else Advance([])

    def forget(self, request_id: int) -> None:
        if request_id not in self._compiled:
            return
        grammar, _ = self._compiled.pop(request_id)
        self._num_users[grammar] -= 1
        if not self._num_users[grammar]:
            del self._num_users[grammar]
        state = self._states.pop(request_id, None)
        if state and state.matcher.is_error():  # perhaps at a limit of the lexer, which stays hit
            self._compile.cache_clear()

    def fill_masks(self, masks: Masks, sequences: list[Sequence]) -> None:
        """No row is empty. That of a failed matcher allows some token, and `advance` refuses it."""
        states = [self._states.get(s.request.id) or self._begin(s) for s in sequences]
        self._fill(masks, states)
        unusual = defaultdict(list)
        for row, sequence in enumerate(sequences):
            request = sequence.request
            if request.min_new_tokens or request.stop_token_ids != self._eos_ids:
                unusual[request.stop_token_ids].append(row)
        if self._tokenizer.vocab_size > self._vocab_size:
            self._keep_to_model(masks, states)
        for stop_ids, rows in unusual.items():
            may_stop = [
                states[row].matcher.is_accepting() and not sequences[row].must_continue
                for row in rows
            ]
            self._set_stops(masks, np.array(rows), stop_ids, np.array(may_stop))

    def is_forced(self, sequence: Sequence) -> bool:
        """Whether the grammar allows one token only. Ask before `advance`."""
        return bool(self._states[sequence.request.id].matcher.compute_ff_tokens())

    def advance(self, sequence: Sequence, token_id: int) -> Advance:
        """Takes a sample, and adds the tokens that must follow it."""
        state = self._states[sequence.request.id]
        matcher, is_stop = state.matcher, token_id in sequence.request.stop_token_ids
        if state.problem:
            return Advance([], "refused", state.problem)
        if (is_stop or token_id in self._eos_ids) and matcher.is_accepting():
            if problem := state.checks.problem(matcher, is_last=True):
                return Advance([], "refused", problem)
            return Advance([token_id], "stop" if is_stop else "complete")
        # The thread's own clock is a system call, so it times only a state that has seemed slow.
        clock = time.thread_time if state.debt_s else time.perf_counter
        started_s = clock()
        matcher.consume_token(token_id)
        forced = self._jump(matcher) if self._may_jump(sequence) else []
        if (spent_s := clock() - started_s) > ALLOWANCE_S:
            state.charge(spent_s if state.debt_s else min(spent_s, _SLOW_BATCH_S))
        return _advance(matcher, [token_id, *forced], state.checks)

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        return self._loading.result()

    @cached_property
    def _eos_ids(self) -> frozenset[int]:
        return frozenset(self._tokenizer.eos_tokens)

    @cached_property
    def _executor(self) -> LLExecutor:
        return LLExecutor(_NUM_THREADS)

    def _start_compiling(self, grammar: str, _copy: int) -> Future[CompiledGrammar]:
        def compile_grammar() -> CompiledGrammar:
            matcher = new_matcher(self._loading.result(), grammar)
            matcher.compute_bitmask()  # the slowest one, and every copy gains from it
            opened, checks = matcher.deep_copy(), ValueChecks(grammar, self._tokenizer)
            return CompiledGrammar(
                matcher, _advance(opened, self._jump(opened), copy(checks)), checks
            )

        return self._compiler.submit(compile_grammar)

    def _may_jump(self, sequence: Sequence) -> bool:
        """A forced token has no logits, and these need them at every position."""
        request = sequence.request
        return self._jumps and not (request.logprobs or request.processor or request.wants_states)

    def _jump(self, matcher: LLMatcher) -> list[int]:
        if forced := matcher.compute_ff_tokens():
            forced = list(takewhile(self._vocab_size.__gt__, forced))
            matcher.consume_tokens(forced)
        return forced

    def _begin(self, sequence: Sequence) -> _GrammarState:
        request_id = sequence.request.id
        state = self._states[request_id] = _GrammarState(self._compiled[request_id][1].result())
        if opening := sequence.tokens[sequence.prompt_len :]:
            state.matcher.consume_tokens(opening.tolist())
        return state

    def _fill(self, masks: Masks, states: list[_GrammarState]) -> None:
        """Masks made together cannot be timed apart, so a slow batch is taken apart for a while."""
        together = [(g.matcher, row) for row, g in enumerate(states) if not g.debt_s]
        is_parallel = len(together) >= _MIN_PARALLEL_ROWS and not self._num_wary_steps
        self._num_wary_steps = max(0, self._num_wary_steps - 1)
        if is_parallel:
            together.sort(key=lambda pair: states[pair[1]].lexer_id)  # a thread takes a run
            started_s = time.perf_counter()
            fill_next_token_bitmask_par(self._executor, together, masks)
            if time.perf_counter() - started_s > _SLOW_BATCH_S:
                self._num_wary_steps = _WARY_STEPS
        for row, state in enumerate(states):
            if state.debt_s or not is_parallel:
                started_s = time.thread_time()
                fill_next_token_bitmask(state.matcher, masks, row)
                state.charge(time.thread_time() - started_s)

    def _keep_to_model(self, masks: Masks, states: list[_GrammarState]) -> None:
        """The tokenizer has tokens that the model lacks."""
        word, place = divmod(self._vocab_size, 32)
        masks[:, word] &= (1 << place) - 1
        masks[:, word + 1 :] = 0
        for row in np.flatnonzero(~masks.any(1)):
            masks[row, 0], states[row].problem = 1, "calls for a token that the model lacks"

    def _set_stops(
        self, masks: Masks, rows: np.ndarray, stop_ids: frozenset[int], may_stop: np.ndarray
    ) -> None:
        """The matcher lets the model's EOS ids end a match. These rows have other ideas."""
        token_ids = np.array([*stop_ids, *self._eos_ids])
        words, columns = np.unique(token_ids // 32, return_inverse=True)
        bits = (1 << token_ids % 32).astype(np.int32)
        hidden, stops = np.zeros((2, len(words)), np.int32)
        np.bitwise_or.at(hidden, columns, bits)
        np.bitwise_or.at(stops, columns[: len(stop_ids)], bits[: len(stop_ids)])
        before = masks[rows[:, None], words]
        masks[rows[:, None], words] = before & ~hidden | stops * may_stop[:, None]
        for index in np.flatnonzero((before & hidden).any(1)):
            if not masks[rows[index]].any():  # the grammar leaves no choice, and has the last word
                masks[rows[index], words] = before[index]


def _advance(matcher: LLMatcher, token_ids: list[int], checks: ValueChecks) -> Advance:
    if problem := checks.problem(matcher):
        return Advance([], "refused", problem)
    if not matcher.is_stopped():
        return Advance(token_ids)
    problem = problem_of(matcher)
    return Advance([], "refused", problem) if problem else Advance(token_ids, "complete")
