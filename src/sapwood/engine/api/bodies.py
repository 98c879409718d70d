"""SGLang's own requests: the bodies of /encode and /generate, and the arguments of `Engine`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

from msgspec import Struct

from sapwood.engine.inputs.generate_input import (
    AdapterName,
    MediaData,
    PerPrompt,
    Priority,
    ProcessorName,
    PromptText,
    Rid,
    Salt,
    WantsStates,
    naming_item,
)
from sapwood.engine.inputs.job import JobOptions
from sapwood.engine.inputs.params import SamplingParams
from sapwood.engine.inputs.sessions import SessionParams
from sapwood.protocol.clip import Modality
from sapwood.protocol.errors import RequestError, unsupported
from sapwood.protocol.schema import HIDDEN, INT64_MAX, Count, doc, is_set, shaped

_Start = Annotated[int, doc("The first prompt position listed. -1: none.", ge=-1, le=INT64_MAX)]
_Rows = list[list[float]]


class PromptLabels(Struct, kw_only=True):
    rid: PerPrompt[Rid] = None
    cache_salt: PerPrompt[Salt] = None
    extra_key: PerPrompt[Salt] = None
    lora_path: PerPrompt[AdapterName] = None
    priority: PerPrompt[Priority] = None


class EncodeBody(PromptLabels, kw_only=True):
    """Give text, input_ids or input_embeds: one prompt, or a list of them for a batch."""

    text: PromptText | list[PromptText] | None = None
    input_ids: Annotated[Any, shaped(list[Count], list[list[Count]])] = None
    input_embeds: Annotated[Any, shaped(_Rows, list[_Rows]), doc("A row for each position.")] = None
    image_data: MediaData = None
    video_data: MediaData = None
    modalities: Modality | list[Modality | list[Modality] | None] | None = None
    add_special_tokens: Annotated[bool, doc("False tokenizes `text` without adding BOS.")] = True
    log_metrics: Annotated[bool, doc("False leaves the request out of /metrics.")] = True
    audio_data: Annotated[Any, HIDDEN] = None
    return_routed_experts: Annotated[Any, HIDDEN] = None
    session_id: Annotated[Any, HIDDEN] = None

    def __post_init__(self) -> None:
        for name in "audio_data", "return_routed_experts", "session_id":
            if is_set(getattr(self, name)):
                raise unsupported(name)

    def options(self, **more: Any) -> JobOptions:
        return JobOptions(
            add_special_tokens=self.add_special_tokens, log_metrics=self.log_metrics, **more
        )


class GenerateBody(EncodeBody, kw_only=True):
    """Give text, input_ids or input_embeds: one prompt, or a list of them for a batch."""

    sampling_params: PerPrompt[SamplingParams] = None
    stream: bool = False
    session_params: PerPrompt[SessionParams] = None
    return_logprob: PerPrompt[bool] = None
    logprob_start_len: PerPrompt[_Start] = None
    top_logprobs_num: PerPrompt[Count] = None
    token_ids_logprob: Annotated[
        Any, shaped(list[Count], list[list[Count] | None]), doc("To score at every position.")
    ] = None
    return_text_in_logprobs: bool = False
    return_hidden_states: PerPrompt[WantsStates] = None
    custom_logit_processor: PerPrompt[ProcessorName] = None

    def options(self, **more: Any) -> JobOptions:
        texts = self.return_text_in_logprobs
        return super().options(
            stream=self.stream, text_in_logprobs=texts, allows_empty_prompt=True, **more
        )


@contextmanager
def bare_names() -> Iterator[None]:
    """In errors a sampling parameter goes by its own name, and a batch's item by its number."""
    try:
        yield
    except RequestError as error:
        place = re.search(r"\[(\d+)\]", error.field)
        field = re.sub(r"\[\d+\]", "", error.field).removeprefix("sampling_params.")
        with naming_item(int(place[1]) if place else 0, bool(place)):
            raise RequestError(field, error.problem) from None
