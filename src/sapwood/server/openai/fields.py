"""The request fields that completions and chat share, and those that neither can honour."""

import secrets

from sapwood.engine.core import Core
from sapwood.engine.inputs import fields
from sapwood.protocol.errors import RequestError
from sapwood.server.common.sampling import DECISIVE, SAMPLING_FIELDS, sampling_of
from sapwood.server.common.spellings import CONSTRAINT_FIELDS, Constraint, without_constraints
from sapwood.server.common.unknown import check_unknown
from sapwood.server.http.body import Body
from sapwood.text.tokenizer import Tokenizer

MAX_MODEL_CHARACTERS = 4096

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
    "modalities": (["text"],),
    "store": (False,),
    **dict.fromkeys(("input_ids", "input_embeds", "audio_data"), ()),
}
# Other engines' switches, which ask for nothing of a model that does not reason.
_REASONING = ("reasoning", "thinking", "think", "enable_thinking", "thinking_budget")
COMPLETION_FIELDS = frozenset(
    {"prompt", "max_tokens", "logprobs", "echo", "image_data", "video_data", "add_special_tokens"}
)
CHAT_FIELDS = frozenset(
    {"messages", "max_tokens", "max_completion_tokens", "logprobs", "top_logprobs"}
    | {"chat_template_kwargs", "continue_final_message", "tools", "tool_choice"}
    | {"add_generation_prompt", "documents", "parse_special"}
    | {"parallel_tool_calls", "reasoning_effort", "separate_reasoning", "stream_reasoning"}
)
_ROUTE_FIELDS = COMPLETION_FIELDS | CHAT_FIELDS
KNOWN_FIELDS = _ROUTE_FIELDS.union(
    ("model", "stream_options", *CONSTRAINT_FIELDS, *SAMPLING_FIELDS, *_TOP_LEVEL),
    _INERT,
    _UNSUPPORTED,
)
_DECISIVE = {
    **DECISIVE,
    **{name: name for name in (*_ROUTE_FIELDS, "lora_path", "cache_salt")},
    **dict.fromkeys(("return_logprob", "top_logprobs_num", "token_ids_logprob"), "logprobs"),
}


def client_names(constraint: Constraint | None) -> dict[str, str]:
    """Native field -> the name under which the client sent it."""
    names = {"min_new_tokens": "min_tokens", "sampling_seed": "seed"}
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
    reasons = (
        "messages" in own_fields and core.chat_template and core.chat_template.reasoning_parser
    )
    switches = dict.fromkeys(_REASONING if reasons else (), "reasoning_effort")
    check_unknown(without_constraints(body), KNOWN_FIELDS - {"nvext"}, _DECISIVE | switches)

    request: Body = {name: body[name] for name in _TOP_LEVEL if name in body}
    request["lora_path"] = core.adapters.named_in(body)
    if request.get("rid") is None:
        request["rid"] = id_prefix + secrets.token_hex(16)
    request["sampling_params"] = (core.settings.preferred_sampling_params or {}) | sampling_of(body)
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
