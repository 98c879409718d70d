"""Scores items against a query, by the probability of chosen tokens coming next."""

import math
from collections.abc import Mapping
from typing import Any

from sapwood.engine.core import Core
from sapwood.engine.inputs import fields
from sapwood.engine.inputs.checks import MAX_CHOICES, MAX_TOTAL_PROMPT_TOKENS
from sapwood.engine.inputs.job import Dialect
from sapwood.engine.outputs.delta import Delta
from sapwood.protocol.errors import RequestError, WorkerError

SCORE_FIELDS = frozenset(
    {"query", "items", "label_token_ids", "apply_softmax", "item_first", "cache_salt", "lora_path"}
)
_NAMES = {"text": "items", "input_ids": "items", "token_ids_logprob": "label_token_ids"}


class Scoring:
    """Checks a request. Run its `job`, and give `scores` the results."""

    def __init__(
        self, core: Core, body: Mapping[str, Any], tenant: str, *, is_trusted: bool = False
    ) -> None:
        self._normalises = fields.flag("apply_softmax", body.get("apply_softmax"))
        labels = fields.token_ids(
            "label_token_ids", body.get("label_token_ids"), core.info.vocab_size
        )
        if not len(labels):
            raise RequestError("label_token_ids", "is empty: give at least one token id")
        request = {
            **_prompts(body, core.info.vocab_size, is_trusted),
            "sampling_params": {"max_new_tokens": 1, "min_new_tokens": 0, "n": 1, "temperature": 0},
            "return_logprob": True,
            "token_ids_logprob": labels.tolist(),
            "cache_salt": body.get("cache_salt"),
            "lora_path": core.adapters.named_in(body),
        }
        self.job = core.prepare(
            request, Dialect(_NAMES, raw_logprobs=True, is_trusted=is_trusted), tenant
        )

    def scores(self, results: list[Delta]) -> list[list[float]]:
        """For each item, each label's probability."""
        return list(map(self._probabilities, results))

    def _probabilities(self, result: Delta) -> list[float]:
        if not result.logprobs:
            raise WorkerError(f"scoring ended early: {result.finish and result.finish.message}")
        logprobs = result.logprobs[0].asked_logprobs
        if not self._normalises:
            return list(map(math.exp, logprobs))
        highest = max(logprobs)
        weights = [math.exp(logprob - highest) for logprob in logprobs]
        total = sum(weights)
        return [weight / total for weight in weights]


def _prompts(body: Mapping[str, Any], vocab_size: int, is_trusted: bool) -> dict[str, list[Any]]:
    query: Any = body.get("query")
    items: Any = body.get("items")
    is_text = isinstance(query, str)
    if not is_text:
        query = fields.token_ids("query", query, vocab_size).tolist()
    items = [items] if isinstance(items, str) else items
    if not fields.is_list(items) or not len(items):
        raise RequestError("items", "must be a list of texts, or of lists of token ids")
    # The query is about to be copied for each item.
    is_huge = len(items) > MAX_CHOICES or len(query) * len(items) > MAX_TOTAL_PROMPT_TOKENS
    if is_huge and not is_trusted:
        problem = (
            f"at most {MAX_CHOICES}, times the query's length at most {MAX_TOTAL_PROMPT_TOKENS}"
        )
        raise RequestError("items", f"must number {problem}: split the request")
    if not is_text:
        items = [fields.token_ids("items", item, vocab_size).tolist() for item in items]
    elif not all(isinstance(item, str) for item in items):
        raise RequestError("items", "must be texts, as the query is")
    is_first = fields.flag("item_first", body.get("item_first"))
    prompts = [item + query if is_first else query + item for item in items]
    return {"text" if is_text else "input_ids": prompts}
