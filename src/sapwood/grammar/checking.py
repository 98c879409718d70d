"""Checks each JSON value as it ends, if its grammar holds only a part of its schema."""

import time

from llguidance import LLMatcher, LLTokenizer

from sapwood.grammar.matchers import checks_of

CHECK_BUDGET_S = 0.5  # of processor time, for all the values of one reply


class ValueChecks:
    """Follows one matcher. A copy follows another."""

    def __init__(self, grammar: str, tokenizer: LLTokenizer) -> None:
        self._schemas = checks_of(grammar)
        self._eos_id = tokenizer.eos_token
        self._num_checked = 0
        self._left_s = CHECK_BUDGET_S
        if self._schemas:
            from sapwood.grammar.validation import SchemaJudge  # jsonschema is slow to import

            self._new_judge = SchemaJudge

    def problem(self, matcher: LLMatcher, *, is_last: bool = False) -> str | None:
        """With the values that have ended since it was last asked."""
        if not self._schemas or matcher.is_error():
            return None
        if is_last and not matcher.is_stopped():  # a number ends only with what follows it
            matcher = matcher.deep_copy()
            matcher.consume_token(self._eos_id)
        for name, text in matcher.get_captures()[self._num_checked :]:
            self._num_checked += 1
            started_s = time.thread_time()
            if problem := self._new_judge(self._left_s).problem(self._schemas[name], text):
                return problem
            self._left_s -= time.thread_time() - started_s
        return None
