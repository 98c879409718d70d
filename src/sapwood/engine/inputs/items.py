"""Splits a native request, which may be a batch, into one item for each prompt."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from sapwood.engine.inputs import fields
from sapwood.protocol.errors import RequestError

Item = dict[str, Any]

# Field -> how deep the lists of a single prompt are.
SOURCES = {"text": 0, "input_ids": 1, "input_embeds": 2}
MEDIA_FIELDS = ("image_data", "video_data", "modalities")
# One value for the whole batch, or a list with one for each item.
PER_ITEM = (
    *("sampling_params", "rid", "cache_salt", "extra_key", "session_params", "priority"),
    *("return_logprob", "logprob_start_len", "top_logprobs_num", "token_ids_logprob"),
    *("custom_logit_processor", "return_hidden_states", "lora_path", *MEDIA_FIELDS),
)


class Inputs(NamedTuple):
    source: str  # the field that holds the prompts
    prompts: list[Any]
    is_list: bool  # whether they came as a batch, even of one


def inputs_of(body: Mapping[str, Any]) -> Inputs:
    given = [name for name in SOURCES if body.get(name) is not None]
    if len(given) != 1:
        raise RequestError("text", "give exactly one of this field, input_ids and input_embeds")
    source, value = given[0], body[given[0]]
    if not _is_deeper(value, SOURCES[source]):
        return Inputs(source, [value], False)
    if not len(value):
        raise RequestError(source, "is an empty list: give at least one prompt")
    return Inputs(source, [*value], True)


def items_of(body: Mapping[str, Any], inputs: Inputs) -> list[Item]:
    """Each prompt's values of the fields that may differ within a batch."""
    columns, count = [], len(inputs.prompts)
    for name in PER_ITEM:
        value: Any = body.get(name)
        is_column = inputs.is_list and fields.is_list(value)
        if is_column and name == "token_ids_logprob":  # one item's value is a list already
            is_column = len(value) > 0 and (value[0] is None or _is_deeper(value, 1))
        if is_column and name in MEDIA_FIELDS:
            is_column = len(value) > 0
        if is_column and len(value) != count:
            raise RequestError(name, f"has {len(value)} values for {count} prompts")
        if name == "rid" and inputs.is_list and isinstance(value, str) and value:
            columns.append([f"{value}_{index}" for index in range(count)])
        else:
            columns.append(value if is_column else [value] * count)
    return [dict(zip(PER_ITEM, row, strict=True)) for row in zip(*columns, strict=True)]


@contextmanager
def naming_item(index: int, in_batch: bool) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        if not in_batch:
            raise
        raise RequestError(error.field, f"{error.problem} (item {index} of the batch)") from None


def _is_deeper(value: Any, depth: int) -> bool:
    if not (fields.is_list(value) or getattr(value, "ndim", 0) > 0):  # a tensor of embeddings
        return False
    return depth == 0 or (len(value) > 0 and _is_deeper(value[0], depth - 1))
