"""Checks each JSON value as it ends, if its grammar holds only a part of its schema."""

import time

from llguidance import LLMatcher, LLTokenizer

from sapwood.grammar.matchers import checks_of

# Processor time, for all the values of one reply. Every request waits for a check, so a reply
# earns that time by its length, at about the rate that matching is allowed.
FIRST_BUDGET_S = 0.05
BUDGET_PER_BYTE_S = 0.001
MAX_BUDGET_S = 0.5


class ValueChecks:
    """Follows one matcher. A copy follows another."""

    def __init__(self, grammar: str, tokenizer: LLTokenizer) -> None:
        self._schemas = checks_of(grammar)
        self._eos_id = tokenizer.eos_token
        self._num_checked = self._num_bytes = 0
        self._spent_s = 0.0
        if self._schemas:
            from sapwood.grammar.validation import SchemaJudge  # jsonschema is slow to import

            self._judge = SchemaJudge(self._schemas.values())

    def problem(self, matcher: LLMatcher, *, is_last: bool = False) -> str | None:
        """With the values that have ended since it was last asked."""
        if not self._schemas or matcher.is_error():
            return None
        if is_last and not matcher.is_stopped():  # a number ends only with what follows it
            matcher = matcher.deep_copy()
            matcher.consume_token(self._eos_id)
        for name, text in matcher.get_captures()[self._num_checked :]:
            self._num_checked += 1
            self._num_bytes += len(text)
            budget_s = min(FIRST_BUDGET_S + BUDGET_PER_BYTE_S * self._num_bytes, MAX_BUDGET_S)
            started_s = time.thread_time()
            if problem := self._judge.problem(self._schemas[name], text, budget_s - self._spent_s):
                return problem
            self._spent_s += time.thread_time() - started_s
        return None
