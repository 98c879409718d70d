"""Scores items against a query, by the probability of chosen tokens coming next."""

import math
from typing import Annotated, Any

from msgspec import Struct

from sapwood.engine.core import Core
from sapwood.engine.inputs.checks import MAX_TOTAL_PROMPT_TOKENS
from sapwood.engine.inputs.generate_input import (
    MAX_CHOICES,
    AdapterName,
    ModelName,
    PerPrompt,
    Salt,
    inputs_of,
)
from sapwood.engine.inputs.job import JobOptions
from sapwood.engine.inputs.params import SamplingParams
from sapwood.engine.inputs.token_ids import checked_ids, is_list
from sapwood.engine.outputs.delta import Delta
from sapwood.protocol.errors import RequestError, WorkerError, renamed
from sapwood.protocol.schema import Count, shaped

_NAMES = {"text": "items", "input_ids": "items", "token_ids_logprob": "label_token_ids"}
_ONE_TOKEN = SamplingParams(max_new_tokens=1, min_new_tokens=0, n=1, temperature=0)


class ScoreBody(Struct, kw_only=True):
    query: Annotated[Any, shaped(str, list[Count])]
    items: Annotated[Any, shaped(str, list[str], list[list[Count]])]
    label_token_ids: Annotated[Any, shaped(list[Count])]
    apply_softmax: bool = False
    item_first: bool = False
    model: ModelName | None = None
    cache_salt: PerPrompt[Salt] = None
    lora_path: PerPrompt[AdapterName] = None


class Scoring:
    """Checks a request. Run its `job`, and give `scores` the results."""

    def __init__(
        self, core: Core, body: ScoreBody, tenant: str, *, is_trusted: bool = False
    ) -> None:
        self._normalises = body.apply_softmax
        labels = checked_ids("label_token_ids", body.label_token_ids, core.info.vocab_size)
        if not len(labels):
            raise RequestError("label_token_ids", "is empty: give at least one token id")
        options = JobOptions(tenant=tenant, raw_logprobs=True, is_trusted=is_trusted)
        with renamed(_NAMES):
            inputs = inputs_of(
                body,
                is_trusted=is_trusted,
                **next_token_fields(labels.tolist()),
                lora_path=core.adapters.named_in(body.model, body.lora_path),
                **_prompts(body, core.info.vocab_size, is_trusted),
            )
            self.job = core.prepare(inputs, options)

    def scores(self, results: list[Delta]) -> list[list[float]]:
        """For each item, each label's probability."""
        return list(map(self._probabilities, results))

    def _probabilities(self, result: Delta) -> list[float]:
        logprobs = next_token_logprobs(result)
        if not self._normalises:
            return list(map(math.exp, logprobs))
        highest = max(logprobs)
        weights = [math.exp(logprob - highest) for logprob in logprobs]
        total = sum(weights)
        return [weight / total for weight in weights]


def next_token_fields(token_ids: list[int]) -> dict[str, Any]:
    """Those of `GenerateInput` that ask how likely each is to follow the prompt."""
    return {"sampling_params": _ONE_TOKEN, "return_logprob": True, "token_ids_logprob": token_ids}


def next_token_logprobs(result: Delta) -> list[float]:
    if not result.logprobs:
        raise WorkerError(f"scoring ended early: {result.error}")
    return result.logprobs[0].asked_logprobs


def _prompts(body: ScoreBody, vocab_size: int, is_trusted: bool) -> dict[str, list[Any]]:
    is_text = isinstance(body.query, str)
    query = body.query if is_text else checked_ids("query", body.query, vocab_size).tolist()
    items = [body.items] if isinstance(body.items, str) else body.items
    if not is_list(items) or not len(items):
        raise RequestError("items", "must be a list of texts, or of lists of token ids")
    # The query is about to be copied for each item.
    is_huge = len(items) > MAX_CHOICES or len(query) * len(items) > MAX_TOTAL_PROMPT_TOKENS
    if is_huge and not is_trusted:
        limits = (
            f"at most {MAX_CHOICES}, times the query's length at most {MAX_TOTAL_PROMPT_TOKENS}"
        )
        raise RequestError("items", f"must number {limits}: split the request")
    if not is_text:
        items = [checked_ids("items", item, vocab_size).tolist() for item in items]
    elif not all(isinstance(item, str) for item in items):
        raise RequestError("items", "must be texts, as the query is")
    prompts = [item + query if body.item_first else query + item for item in items]
    return {"text" if is_text else "input_ids": prompts}
