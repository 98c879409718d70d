"""What every API asks of the engine: one `GenerateInput` for each prompt."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

from msgspec import Meta, Struct

from sapwood.engine.inputs.params import SamplingParams
from sapwood.engine.inputs.sessions import SessionParams
from sapwood.engine.inputs.token_ids import is_list
from sapwood.protocol.clip import Modality
from sapwood.protocol.errors import RequestError
from sapwood.protocol.json import Json
from sapwood.protocol.request import ThinkingBudget
from sapwood.protocol.schema import doc, is_set, shaped

T = TypeVar("T")

MAX_PROMPT_CHARACTERS = 1 << 23
MAX_NAME_CHARACTERS = 256  # in a rid or a cache salt
MAX_PRIORITY = 2**62
MAX_CHOICES = 16_384  # in one request, unless its caller is trusted

# The types of the fields that several bodies have.
PerPrompt: TypeAlias = T | list[T | None] | None  # one value for a batch, or one for each prompt
PromptText = Annotated[str, Meta(max_length=MAX_PROMPT_CHARACTERS)]
Rid = Annotated[str, doc("The request's id.", min_length=1, max_length=MAX_NAME_CHARACTERS)]
Salt = Annotated[str, doc("Only equal salts share the cache.", max_length=MAX_NAME_CHARACTERS)]
Priority = Annotated[
    int, doc("Needs --enable-priority-scheduling.", ge=-MAX_PRIORITY, le=MAX_PRIORITY)
]
_Idle = Annotated[bool, doc("False names none.")]
AdapterName = Annotated[str, doc("The name of a loaded adapter.", max_length=4096)] | _Idle
ModelName = Annotated[str, doc("The model's or an adapter's.", max_length=4096)]
ProcessorName = Annotated[str, doc("One that the server offers.")] | _Idle
WantsStates = Annotated[bool, doc("Needs --enable-return-hidden-states.")]
KeptTokens = Annotated[int, doc("The most tokens of a prompt to keep. -1: all that fit.", ge=-1)]
CutSide = Annotated[Literal["left", "right"], doc("The end that truncation removes.")]
PromptName = Annotated[
    str, doc("One of the model's own prompts, such as query.", max_length=MAX_NAME_CHARACTERS)
]
MediaData = Annotated[
    Any, shaped(str, Json, list[Any]), doc("Data URLs or base64; URLs and paths where allowed.")
]

# Field -> how deep the lists of a single prompt are.
_SOURCES = {"text": 0, "input_ids": 1, "input_embeds": 2}
_LISTS = ("image_data", "video_data", "modalities", "token_ids_logprob")  # even for one prompt


class GenerateInput(Struct, kw_only=True):
    """One prompt and its options. Whatever does not depend on the model has been checked."""

    text: str | None = None  # exactly one of these three
    input_ids: Any = None
    input_embeds: Any = None
    image_data: Any = None
    video_data: Any = None
    modalities: Modality | list[Modality] | None = None
    sampling_params: SamplingParams | None = None
    preamble: str = ""  # see `Constraint` for these two
    begun: str = ""
    thinking_budget: ThinkingBudget | None = None
    resume_hints: tuple[int, ...] = ()  # counts of `input_ids` that later prompts may share
    second_start: int = 0  # these two as in `Request`
    pooled_start: int = 0
    truncate_prompt_tokens: int = 0  # see `KeptTokens`; 0 cuts nothing
    truncation_side: CutSide | None = None
    rid: str | None = None
    batch_rid: str | None = None  # if one was given for the whole batch
    cache_salt: str | None = None
    extra_key: str | None = None
    lora_path: str | None = None
    priority: int = 0
    session_params: SessionParams | None = None
    return_logprob: bool = False
    logprob_start_len: int = -1
    top_logprobs_num: int = 0
    token_ids_logprob: Any = None
    return_hidden_states: bool = False
    custom_logit_processor: str | None = None

    @property
    def source(self) -> str:
        """The field that holds the prompt."""
        if self.text is not None:
            return "text"
        return "input_ids" if self.input_embeds is None else "input_embeds"


Inputs = GenerateInput | list[GenerateInput]  # a list is a batch, even of one


def inputs_of(body: Struct, *, is_trusted: bool = False, **fields: Any) -> Inputs:
    """From `fields`, and the fields of `body` that `GenerateInput` has too.

    Where the prompts are a batch, any other field may be a list with a value for each.
    """
    given = {name: getattr(body, name) for name in _fields_in_common(type(body))} | fields
    given = {name: value for name, value in given.items() if value is not None}
    sources = given.keys() & _SOURCES
    if len(sources) != 1:
        raise RequestError("text", "give exactly one of this field, input_ids and input_embeds")
    (source,) = sources
    if not _is_deeper(given[source], _SOURCES[source]):
        for name in [name for name in given if isinstance(given[name], list)]:
            if name not in (source, *_LISTS) and is_set(given.pop(name)):
                raise RequestError(name, "is a list, but there is one prompt: give one value")
        return GenerateInput(**given)

    count = len(given[source])
    if not count:
        raise RequestError(source, "is an empty list: give at least one prompt")
    if count > MAX_CHOICES and not is_trusted:
        raise RequestError(source, f"has {count} prompts, but the limit is {MAX_CHOICES}: split it")
    if isinstance(rid := given.get("rid"), str):
        given |= {"batch_rid": rid, "rid": [f"{rid}_{index}" for index in range(count)]}
    columns = {n: given.pop(n) for n in [*given] if n == source or _is_column(n, given[n])}
    for name, column in columns.items():
        if len(column) != count:
            raise RequestError(name, f"has {len(column)} values for {count} prompts")
    if any(each is None for each in columns[source]):
        raise RequestError(source, "has a null in place of a prompt")
    rows = (zip(columns, row, strict=True) for row in zip(*columns.values(), strict=True))
    return [GenerateInput(**given, **{n: x for n, x in row if x is not None}) for row in rows]


def listed(inputs: Inputs) -> list[GenerateInput]:
    return inputs if isinstance(inputs, list) else [inputs]


@contextmanager
def naming_item(index: int, in_batch: bool) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        if not in_batch:
            raise
        problem = f"{error.problem} (item {index} of the batch)"
        raise error.reworded(error.field, problem) from None


@cache
def _fields_in_common(kind: type[Struct]) -> list[str]:
    return [name for name in kind.__struct_fields__ if name in GenerateInput.__struct_fields__]


def _is_column(name: str, value: Any) -> bool:
    if name == "token_ids_logprob":
        return is_list(value) and len(value) > 0 and (value[0] is None or is_list(value[0]))
    return is_list(value) and (len(value) > 0 or name not in _LISTS)


def _is_deeper(value: Any, depth: int) -> bool:
    if not (is_list(value) or getattr(value, "ndim", 0) > 0):  # a tensor of embeddings
        return False
    return depth == 0 or (len(value) > 0 and _is_deeper(value[0], depth - 1))
