"""The request fields that completions and chat share, and those that neither can honour."""

import secrets

from sapwood.engine import fields
from sapwood.engine.core import Core
from sapwood.protocol.errors import RequestError
from sapwood.server.body import Body
from sapwood.server.openai.constraints import Constraint
from sapwood.server.unknown import warn_of_unknown
from sapwood.text.tokenizer import Tokenizer

MAX_MODEL_CHARACTERS = 4096

# Field -> the native sampling parameter that it becomes. The engine checks their values, and
# refuses those of features that it lacks.
_SAMPLING = {
    **{
        name: name
        for name in (
            *("n", "temperature", "top_p", "top_k", "min_p", "logit_bias"),
            *("frequency_penalty", "presence_penalty", "repetition_penalty"),
            *("stop", "stop_token_ids", "stop_regex", "no_stop_trim", "ignore_eos"),
            *("skip_special_tokens", "spaces_between_special_tokens"),
            *("regex", "ebnf", "json_schema", "structural_tag", "custom_params"),
        )
    },
    "min_tokens": "min_new_tokens",
    "seed": "sampling_seed",
}
# These go to the native request as they are.
_TOP_LEVEL = (
    *("stream", "rid", "cache_salt", "extra_key", "priority", "session_params", "session_id"),
    *("custom_logit_processor", "return_hidden_states", "return_routed_experts", "lora_path"),
)
# These change nothing that is generated.
_INERT = (
    *("user", "metadata", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention"),
)
# Field -> its values that ask for nothing, beside null.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "suffix": ("",),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "store": (False,),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "include_stop_str_in_output": (False,),
    **dict.fromkeys(("audio", "web_search_options", "verbosity", "input_embeds", "audio_data"), ()),
    **dict.fromkeys(("chat_template", "truncate_prompt_tokens", "prompt_logprobs"), ()),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
    **dict.fromkeys(("structured_outputs", "allowed_token_ids", "bad_words", "input_ids"), ()),
}
COMPLETION_FIELDS = frozenset(
    {"prompt", "max_tokens", "logprobs", "echo", "image_data", "video_data"}
)
CHAT_FIELDS = frozenset(
    {"messages", "max_tokens", "max_completion_tokens", "logprobs", "top_logprobs"}
    | {"chat_template_kwargs", "continue_final_message", "tools", "tool_choice"}
    | {"add_generation_prompt", "documents", "parse_special"}
    | {"parallel_tool_calls", "reasoning_effort", "separate_reasoning", "stream_reasoning"}
)
_ROUTE_FIELDS = COMPLETION_FIELDS | CHAT_FIELDS
KNOWN_FIELDS = _ROUTE_FIELDS.union(
    ("model", "stream_options", "response_format"), _SAMPLING, _TOP_LEVEL, _INERT, _UNSUPPORTED
)


def client_names(constraint: Constraint | None) -> dict[str, str]:
    """Native field -> the name under which the client sent it."""
    names = {native: name for name, native in _SAMPLING.items() if native != name}
    return names | ({constraint.parameter: constraint.origin} if constraint else {})


def native_request(core: Core, body: Body, own_fields: frozenset[str], id_prefix: str) -> Body:
    """The native request, less what the route makes of `own_fields`."""
    for name, value in body.items():
        if value is None or name in own_fields:
            continue
        if name in _UNSUPPORTED and value not in _UNSUPPORTED[name]:
            raise fields.unsupported(name)
        if name in _ROUTE_FIELDS and value not in (False, [], "none"):
            raise RequestError(name, "is not a field of this route: leave it out")
    warn_of_unknown(body, KNOWN_FIELDS)

    request: Body = {name: body[name] for name in _TOP_LEVEL if name in body}
    request["lora_path"] = core.adapters.named_in(body)
    if request.get("rid") is None:
        request["rid"] = id_prefix + secrets.token_hex(16)
    request["sampling_params"] = (core.settings.preferred_sampling_params or {}) | {
        native: body[name] for name, native in _SAMPLING.items() if body.get(name) is not None
    }
    return request


def model_name(core: Core, body: Body) -> str:
    """What the reply calls the model: the one that answers, whichever the request named."""
    if body.get("model") is not None:
        fields.string("model", body["model"], MAX_MODEL_CHARACTERS)
    adapter = core.adapters.named_in(body)
    return adapter if adapter and isinstance(adapter, str) else core.settings.served_model_name


def tokenizer_of(core: Core) -> Tokenizer:
    if core.tokenizer is None:
        raise RequestError("model", "is served with --skip-tokenizer-init: use /generate")
    return core.tokenizer
