"""Shapes deltas as the replies of /generate and `Engine.generate`."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import fmean
from typing import Annotated, Any, Literal, NotRequired, TypedDict, cast

import numpy as np

from sapwood.engine.core import Core
from sapwood.engine.inputs.job import Job, Prompt
from sapwood.engine.outputs.delta import Delta
from sapwood.protocol.messages import TokenLogprobs
from sapwood.protocol.schema import doc
from sapwood.text.reasoning import REASONING_FORMATS, ReasoningCounter

_MARKER_TOKENS = 16  # enough of a prompt's end to show whether it opens or closes the reasoning
_ERROR_TYPES: dict[int | None, str] = {400: "BadRequestError", 500: "InternalServerError"}


_Entries = Annotated[list[list[Any]], doc("[logprob, token id, text or null] for each token.")]


class FinishInfo(TypedDict):
    type: Literal["stop", "length", "abort"]
    matched: NotRequired[int | str | None]
    length: NotRequired[int]
    message: NotRequired[str | None]
    status_code: NotRequired[int | None]
    err_type: NotRequired[str | None]


class _Extras(TypedDict, total=False):
    input_token_logprobs: _Entries
    output_token_logprobs: _Entries
    input_top_logprobs: list[_Entries | None]
    output_top_logprobs: list[_Entries]
    input_token_ids_logprobs: list[_Entries | None]
    output_token_ids_logprobs: list[_Entries]
    normalized_prompt_logprob: float | None
    hidden_states: list[Any]
    spec_verify_ct: int
    spec_accept_length: float
    e2e_latency: Annotated[float, doc("In seconds.")]


class MetaInfo(_Extras):
    id: str
    finish_reason: FinishInfo | None
    prompt_tokens: int
    completion_tokens: int
    completion_tokens_wo_jump_forward: int
    reasoning_tokens: int
    cached_tokens: int
    num_retractions: int
    weight_version: str


class GenerateReply(TypedDict):
    text: NotRequired[str]
    output_ids: list[int]
    meta_info: MetaInfo
    index: NotRequired[Annotated[int, doc("Of the choice, in a stream that has several.")]]


@dataclass(slots=True)
class _Sent:
    """What a choice's stream has carried so far."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    columns: dict[str, list[Any]] = field(default_factory=dict)


class NativeReplies:
    """One job's replies. A streamed one repeats all that came before, unless set otherwise."""

    def __init__(self, core: Core, job: Job) -> None:
        self.job = job
        self._tokenizer = core.tokenizer
        self._hidden_size = core.info.hidden_size
        self._weight_version = core.supervisor.weight_version
        self._speculates = core.settings.speculative_algorithm != "none"
        self._is_cumulative = job.stream and not core.settings.incremental_streaming_output
        self._sent: dict[int, _Sent] = defaultdict(_Sent)
        parser = core.chat_template and core.chat_template.reasoning_parser
        self._reasoning = REASONING_FORMATS.get(parser or "")
        self._counters: dict[int, ReasoningCounter] = {}
        self._prompt_means: dict[int, float] = {}

    def whole(self, results: Iterable[Delta]) -> GenerateReply | list[GenerateReply]:
        """The reply to a job that does not stream, from its choices in order."""
        replies = [self.reply(delta) for delta in results]
        return replies if self.job.is_batch else replies[0]

    def reply(self, delta: Delta) -> GenerateReply:
        """Takes each of the job's deltas once, in the order received."""
        prompt = self.job.prompt_of(delta.index)
        text, token_ids = delta.text, delta.token_ids
        columns = self._logprobs(prompt, delta) if prompt.request.logprobs else {}
        if prompt.request.wants_states:
            columns["hidden_states"] = hidden_states(delta, self._hidden_size)
        if self._is_cumulative:
            # New lists each time: the caller may keep or change earlier replies.
            sent = self._sent[delta.index]
            text = sent.text = sent.text + text
            sent.token_ids += token_ids
            token_ids = sent.token_ids.copy()
            for key, entries in columns.items():
                sent.columns.setdefault(key, []).extend(entries)
                columns[key] = sent.columns[key].copy()

        meta_info: MetaInfo = {
            "id": self.job.rid_of(delta.index),
            "finish_reason": _ending(delta, prompt) if delta.finish else None,
            "prompt_tokens": delta.prompt_tokens,
            "completion_tokens": delta.completion_tokens,
            "completion_tokens_wo_jump_forward": delta.completion_tokens - delta.jumped_tokens,
            "reasoning_tokens": self._num_reasoning_tokens(prompt, delta) if self._reasoning else 0,
            "cached_tokens": delta.cached_tokens,
            "num_retractions": delta.num_preemptions,
            "weight_version": delta.weight_version or self._weight_version,
        }
        if columns:
            meta_info.update(cast(MetaInfo, columns))
        if self._speculates:
            num_steps = delta.completion_tokens - delta.jumped_tokens - delta.drafted_tokens
            meta_info["spec_verify_ct"] = num_steps
            meta_info["spec_accept_length"] = delta.completion_tokens / max(1, num_steps)
        if prompt.request.logprobs:
            meta_info["normalized_prompt_logprob"] = self._prompt_mean(delta)
        if delta.finish:
            meta_info["e2e_latency"] = delta.latency_s
            self._sent.pop(delta.index, None)
        reply: GenerateReply = {"text": text, "output_ids": token_ids, "meta_info": meta_info}
        if self._tokenizer is None:
            del reply["text"]
        if self.job.is_batch and self.job.stream:
            reply["index"] = delta.index
        return reply

    def _num_reasoning_tokens(self, prompt: Prompt, delta: Delta) -> int:
        assert self._reasoning and self._tokenizer
        if (counter := self._counters.get(delta.index)) is None:
            last_ids = prompt.token_ids[-_MARKER_TOKENS:].tolist()
            ending = self._tokenizer.join_bytes(last_ids, skip_special_tokens=False)
            phase = self._reasoning.phase_after(ending.decode(errors="replace"))
            counter = self._counters[delta.index] = ReasoningCounter(self._reasoning, phase)
        counter.add(map(self._tokenizer.token_bytes, delta.token_ids))
        return counter.num_tokens

    def _prompt_mean(self, delta: Delta) -> float | None:
        if delta.prompt_logprobs:
            self._prompt_means[delta.index] = fmean(x.logprob for x in delta.prompt_logprobs)
        return self._prompt_means.get(delta.index)

    def _logprobs(self, prompt: Prompt, delta: Delta) -> dict[str, list[Any]]:
        input_ids: list[int] = []
        input_scores: list[TokenLogprobs | None] = []
        if delta.completion_tokens == len(delta.token_ids):  # the choice's first delta
            # The first token listed has no score. An abort leaves later ones unscored and unlisted.
            start = prompt.logprob_start
            input_ids = prompt.token_ids[start : start + 1 + len(delta.prompt_logprobs)].tolist()
            input_scores = [None, *delta.prompt_logprobs] if input_ids else []
        return {
            **self._columns("input", prompt, input_ids, input_scores),
            **self._columns("output", prompt, delta.token_ids, [*delta.logprobs]),
        }

    def _columns(
        self, side: str, prompt: Prompt, token_ids: list[int], scores: list[TokenLogprobs | None]
    ) -> dict[str, list[Any]]:
        assert prompt.request.logprobs
        logprobs = [score.logprob if score else None for score in scores]
        columns: dict[str, list[Any]] = {
            f"{side}_token_logprobs": self._entries(logprobs, token_ids)
        }
        if prompt.request.logprobs.num_top:
            columns[f"{side}_top_logprobs"] = [
                score and self._entries(score.top_logprobs, score.top_ids) for score in scores
            ]
        if asked_ids := prompt.request.logprobs.token_ids:
            columns[f"{side}_token_ids_logprobs"] = [
                score and self._entries(score.asked_logprobs, asked_ids) for score in scores
            ]
        return columns

    def _entries(self, logprobs: Iterable[float | None], token_ids: list[int]) -> list[list[Any]]:
        tokenizer = self._tokenizer if self.job.options.text_in_logprobs else None
        return [
            [logprob, token_id, tokenizer.token_text(token_id) if tokenizer else None]
            for logprob, token_id in zip(logprobs, token_ids, strict=True)
        ]


def hidden_states(delta: Delta, hidden_size: int) -> list[Any]:
    """A choice's first delta starts with the prompt's matrix. Then comes a vector for each step."""
    rows: list[Any] = np.frombuffer(delta.states, np.float32).reshape(-1, hidden_size).tolist()
    if rows and delta.completion_tokens == len(delta.token_ids):
        return [rows[: delta.prompt_tokens], *rows[delta.prompt_tokens :]]
    return rows


def _ending(delta: Delta, prompt: Prompt) -> FinishInfo:
    if delta.finish == "stop":
        return {"type": "stop", "matched": delta.matched}
    if delta.finish == "length":
        return {"type": "length", "length": prompt.request.max_new_tokens}
    return {
        "type": "abort",
        "message": delta.error,
        "status_code": delta.status_code,
        "err_type": _ERROR_TYPES.get(delta.status_code),
    }
