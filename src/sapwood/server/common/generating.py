"""What the bodies of Completions, Chat, Messages and Responses have in common."""

from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, ClassVar, Self

from msgspec import UNSET, Struct, UnsetType, field
from starlette.exceptions import HTTPException

from sapwood.engine.core import Core
from sapwood.engine.inputs.generate_input import (
    AdapterName,
    CutSide,
    KeptTokens,
    ModelName,
    PerPrompt,
    Priority,
    ProcessorName,
    PromptText,
    Rid,
    Salt,
    WantsStates,
    inputs_of,
)
from sapwood.engine.inputs.job import Job, JobOptions
from sapwood.engine.inputs.params import SamplingParams, Seed
from sapwood.engine.inputs.sessions import SessionParams
from sapwood.engine.outputs.delta import Delta
from sapwood.protocol.errors import RequestError
from sapwood.protocol.json import Json
from sapwood.protocol.request import Retention
from sapwood.protocol.schema import HIDDEN, Count, convert, is_set, json_schema, shaped
from sapwood.server.common.retention import MAX_RETENTION_S, RetentionPolicy, longest_ttl_s
from sapwood.server.common.spellings import (
    SAMPLING_FIELDS,
    AskedConstraint,
    ResponseFormat,
    constraint_of,
    limit_of,
    sampling_of,
)
from sapwood.server.common.unknown import DECISIVE, check_unknown
from sapwood.server.http.body import Respelled
from sapwood.text.tokenizer import Tokenizer

NOT_HERE = "leave it out"

# Each of these is some route's own field. A route that does not declare it refuses it.
_OWN_FIELDS = (
    *("prompt", "echo", "image_data", "video_data", "add_special_tokens", "max_tokens"),
    *("messages", "max_completion_tokens", "logprobs", "top_logprobs", "tools", "tool_choice"),
    *("chat_template_kwargs", "continue_final_message", "add_generation_prompt", "documents"),
    *("parse_special", "parallel_tool_calls", "reasoning_effort", "thinking_token_budget"),
    *("separate_reasoning", "stream_reasoning", "store"),
)
_NO_ONES_FIELDS = (
    *("input_ids", "input_embeds", "audio_data", "modalities"),
    *("session_id", "return_routed_experts"),
)
_IDLE = (0, "none", ["text"])  # values that ask for nothing, beside those that are not set
_DECISIVE = {
    **DECISIVE,
    **{name: name for name in (*_OWN_FIELDS[:-1], "lora_path", "cache_salt")},
    **dict.fromkeys(("return_logprob", "top_logprobs_num", "token_ids_logprob"), "logprobs"),
}


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GeneratingBody(SamplingParams, Respelled, kw_only=True, forbid_unknown_fields=False):
    # Fields that change nothing that is generated, and fields to refuse, with what to do instead.
    inert: ClassVar[tuple[str, ...]] = (
        *("user", "metadata", "service_tier", "safety_identifier", "prediction"),
        *("prompt_cache_key", "verbosity"),
    )
    lacking: ClassVar[Mapping[str, str]] = {}
    generates: ClassVar[bool] = True  # or it only asks for its prompt's tokens

    max_new_tokens: Count | UnsetType | None = field(default=UNSET, name="max_tokens")
    min_new_tokens: Count | None = field(default=None, name="min_tokens")
    sampling_seed: Seed | None = field(default=None, name="seed")
    model: ModelName | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    response_format: Annotated[Any, shaped(ResponseFormat)] = None
    rid: PerPrompt[Rid] = None
    cache_salt: PerPrompt[Salt] = None
    extra_key: PerPrompt[Salt] = None
    prompt_cache_retention: RetentionPolicy | None = None
    prompt_cache_options: Json | None = None
    lora_path: PerPrompt[AdapterName] = None
    priority: PerPrompt[Priority] = None
    session_params: PerPrompt[SessionParams] = None
    custom_logit_processor: PerPrompt[ProcessorName] = None
    return_hidden_states: PerPrompt[WantsStates] = None
    truncate_prompt_tokens: KeptTokens | None = None
    truncation_side: CutSide | None = None
    # What `read` found: an `AskedConstraint` in any spelling, and the fields that it does not know.
    asked_constraint: Annotated[Any, HIDDEN] = None
    unknown: Annotated[Any, HIDDEN] = None

    @classmethod
    def read(cls, given: Json) -> Self:
        known, lacking, names = _spelling_of(cls)
        data = {name: value for name, value in given.items() if name not in SAMPLING_FIELDS}
        data |= {"asked_constraint": constraint_of(given), "unknown": {}}
        if cls.generates:
            for name in given.keys() & lacking.keys():
                if is_set(given[name]) and (name in cls.lacking or given[name] not in _IDLE):
                    raise RequestError(name, f"is not supported on this route: {lacking[name]}")
            data["unknown"] = check_unknown(given, known, _DECISIVE)
            limit = names["max_new_tokens"]  # the route's own spelling outranks any other
            data.pop(limit, None)
            others = {name: value for name, value in given.items() if name != limit}
            data |= {names.get(name, name): x for name, x in sampling_of(others).items()}
            if given.get(limit) is not None:
                data[limit] = limit_of(given[limit])
        body: Self = convert(data, cls)
        return body

    def params(self, constraint: AskedConstraint | None) -> SamplingParams:
        """Its own, with `constraint` in place of any that it has."""
        own = SamplingParams(**{name: getattr(self, name) for name in _SAMPLING_PARAMS})
        return own.updated(constraint.params) if constraint else own

    def retention(self) -> Retention:
        ttl_s = longest_ttl_s("prompt_cache_options", [self.prompt_cache_options], "30m")
        if self.prompt_cache_retention == "24h":
            return Retention(MAX_RETENTION_S)
        return Retention(ttl_s, in_memory=self.prompt_cache_retention is not None)

    def client_names(self, constraint: AskedConstraint | None) -> dict[str, str]:
        """For `renamed`."""
        return _spelling_of(type(self))[2] | (constraint.names if constraint else {})

    def job(
        self,
        core: Core,
        tenant: str,
        default_rid: str,
        add_special_tokens: bool = True,
        **fields: Any,
    ) -> Job:
        """`fields` are those of `GenerateInput` that only the route can work out."""
        adapter = core.adapters.named_in(self.model, self.lora_path)
        inputs = inputs_of(self, rid=self.rid or default_rid, lora_path=adapter, **fields)
        options = JobOptions(
            tenant=tenant,
            stream=self.stream,
            retention=self.retention(),
            add_special_tokens=add_special_tokens,
            raw_logprobs=True,
            fits_new_tokens=True,
        )
        job = core.prepare(inputs, options)
        # /generate ends such a choice as aborted, but here a choice has no place for the reason.
        if lost_turn := next(filter(None, (prompt.lost_turn for prompt in job.prompts)), None):
            raise RequestError(*lost_turn.split(": ", 1))
        return job


_SAMPLING_PARAMS = [*json_schema(SamplingParams)["properties"]]


@cache
def _spelling_of(kind: type[GeneratingBody]) -> tuple[set[str], dict[str, str], dict[str, str]]:
    """The fields that it knows, those that it refuses, and its names for sampling parameters."""
    declared = json_schema(kind)["properties"].keys()
    taken = {*declared, *kind.inert}
    lacking = {name: NOT_HERE for name in (*_OWN_FIELDS, *_NO_ONES_FIELDS) if name not in taken}
    lacking |= kind.lacking
    pairs = zip(kind.__struct_fields__, kind.__struct_encode_fields__, strict=True)
    names = {name: spelled for name, spelled in pairs if name != spelled}
    return {*taken, *lacking, *SAMPLING_FIELDS}, lacking, names


def prompt_fields(name: str, given: Any) -> Json:
    """The fields of `GenerateInput` for one that holds text, token ids, or a list of either."""
    if not isinstance(given, str | list) or given == []:
        raise RequestError(name, "must be text, token ids, or a list of either")
    if isinstance(given, str) or isinstance(given[0], str):
        return {"text": convert(given, PromptText | list[PromptText], name)}
    return {"input_ids": given}


def tokenizer_of(core: Core) -> Tokenizer:
    if core.tokenizer is None:
        raise RequestError("model", "is served with --skip-tokenizer-init: use /generate")
    return core.tokenizer


def check_outcome(delta: Delta) -> None:
    """These APIs have no place in a choice for the reason of a failure."""
    if delta.status_code:
        raise HTTPException(delta.status_code, delta.error)


def token_name(tokenizer: Tokenizer, token_id: int) -> str:
    """Part of a character is spelled out as OpenAI does, so that no two such names collide."""
    spelling = tokenizer.token_bytes(token_id)
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
