"""Finds the logprobs of each choice's own tokens, which may include the end of the prompt."""

from collections.abc import Callable
from statistics import fmean
from typing import Any

from sapwood.lang.choices import ChoicesDecision, ChoicesSamplingMethod, TokenRows, logprobs_of
from sapwood.lang.prefixes import shared_length

# Scores the prompt followed by each ending, from a position on. The first entry has no logprob.
ScoreEndings = Callable[[list[str], int], TokenRows]

# How far back into the prompt to start. Those tokens miss the cache, so the first guess is short.
_FIRST_OVERLAP = 3


def choose(
    choices: list[str],
    method: ChoicesSamplingMethod,
    num_prompt_tokens: int,
    *,
    score_endings: ScoreEndings,
    score_ids: Callable[[list[list[int]]], TokenRows],
) -> ChoicesDecision:
    rows = _own_tokens(choices, num_prompt_tokens, score_endings)
    alone = None
    if method.requires_unconditional_logprobs:
        alone = _evened(score_ids([*map(_ids, rows)]))
        for row in alone:
            row[0][0] = 0.0
    return method(
        choices=choices,
        normalized_prompt_logprobs=[fmean(logprobs_of(row)) for row in rows],
        input_token_logprobs=rows,
        output_token_logprobs=[[] for _ in rows],
        unconditional_token_logprobs=alone,
    )


def _own_tokens(choices: list[str], num_prompt_tokens: int, score: ScoreEndings) -> TokenRows:
    """Each choice's entries, from the first token at which it differs from the prompt alone."""
    overlap = _FIRST_OVERLAP
    while True:
        start = max(num_prompt_tokens - overlap, 0)
        overlap *= 4
        try:
            scored = _evened(score([""] * bool(num_prompt_tokens) + choices, start))
        except (ValueError, RuntimeError) as error:
            if start and "logprob_start_len" in str(error):  # a choice merged many tokens into one
                continue
            raise
        prompt_ids = _ids(scored.pop(0)) if num_prompt_tokens else []
        shared = [shared_length(prompt_ids, _ids(row)) for row in scored]
        if not start or all(shared):
            break
    rows = [row[count:] for row, count in zip(scored, shared, strict=True)]
    if not all(rows):
        raise ValueError(f"choices: {choices[rows.index([])]!r} adds no token to the prompt")
    return rows


def _evened(rows: TokenRows) -> TokenRows:
    """Gives a token one logprob in all the rows that reach it alike, whatever the rounding."""
    tree: dict[int, Any] = {}  # token id -> (its logprob, the tree of what follows it)
    for row in rows:
        branch = tree
        for entry in row:
            entry[0], branch = branch.setdefault(entry[1], (entry[0], {}))
    return rows


def _ids(row: list[Any]) -> list[int]:
    return [entry[1] for entry in row]
