"""The bodies and replies of the two generation routes, as /openapi.json describes them."""

from typing import Any

from sapwood.server.http.description import noted

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

_SCHEMA = noted(dict, "A JSON Schema.")
_RESPONSE_FORMAT = (
    {"type!": ("text", "json_object")},
    {
        "type!": "json_schema",
        "json_schema!": {"schema!": _SCHEMA, "name": str, "description": str, "strict": bool},
    },
    {
        "type!": "structural_tag",
        "structures!": [{"begin!": str, "schema!": _SCHEMA, "end!": str}],
        "triggers!": [str],
    },
)
_SHARED = {
    "model": noted(str, "Checked if the server takes adapters. The reply names what answered."),
    **dict.fromkeys(("max_tokens", "min_tokens", "n", "seed", "top_k", "priority"), int),
    **dict.fromkeys(("temperature", "top_p", "min_p"), float),
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "repetition_penalty"), float),
    **dict.fromkeys(("stream", "no_stop_trim", "ignore_eos", "skip_special_tokens"), bool),
    **dict.fromkeys(("stop", "stop_regex"), (str, [str])),
    **dict.fromkeys(("regex", "ebnf", "json_schema", "structural_tag"), str),
    "lora_path": noted((str, [(str, None)]), "A loaded adapter, which `model` can name too."),
    **dict.fromkeys(("rid", "cache_salt", "extra_key", "custom_logit_processor", "user"), str),
    "stop_token_ids": [int],
    "logit_bias": noted(dict, "Token id -> the number to add to its logit."),
    "stream_options": {"include_usage": bool, "continuous_usage_stats": bool},
    "response_format": _RESPONSE_FORMAT,
    "custom_params": dict,
    "session_params": noted(dict, "As on /generate."),
    "return_hidden_states": bool,
}

_URL = (str, {"url!": str})
_PART = (
    {"type!": "text", "text!": str},
    {"type!": "image_url", "image_url!": _URL, "modalities": ("image", "multi-images", "video")},
    {"type!": "video_url", "video_url!": _URL},
)
_CALL = {"id!": str, "type!": "function", "function!": {"name!": str, "arguments!": str}}
_MESSAGE = {
    "role!": ("system", "developer", "user", "assistant", "tool"),
    "content": (str, [_PART]),
    "tool_calls": [_CALL],
    **dict.fromkeys(("tool_call_id", "name", "reasoning_content"), str),
}
TOOL = {
    "type": "function",
    "function!": {"name!": str, "description": str, "parameters": _SCHEMA, "strict": bool},
}
# The fields that shape a chat's prompt, beside its messages.
PROMPT_OPTIONS = {
    "tools": [TOOL],
    "tool_choice": (
        ("auto", "none", "required"),
        {"type": "function", "function!": {"name!": str}},
    ),
    "chat_template_kwargs": dict,
    "reasoning_effort": EFFORTS,
    "documents": [dict],
    **dict.fromkeys(("continue_final_message", "add_generation_prompt", "parse_special"), bool),
}
MESSAGES = noted([_MESSAGE], minItems=1)

USAGE = {
    **dict.fromkeys(("prompt_tokens!", "completion_tokens!", "total_tokens!"), int),
    "reasoning_tokens": int,
    "prompt_tokens_details": {"cached_tokens!": int},
    "completion_tokens_details": {"reasoning_tokens!": int},
}


def _reply(kind: str, content: dict[str, Any]) -> dict[str, Any]:
    choice = {
        "index!": int,
        **content,
        "finish_reason": ("stop", "length", "tool_calls", "abort"),
        "matched_stop": (int, str),
        "hidden_states": [float],
    }
    envelope = {"id!": str, "object!": kind, "created!": int, "model!": str}
    return {**envelope, "choices!": [choice], "usage": USAGE}


_ENTRY = {"token!": str, "logprob!": (float, None), "bytes!": [int]}
_FORCED = noted(bool, "True where a constraint allowed no other token.")
_CHAT_LOGPROBS = {"content!": [{**_ENTRY, "top_logprobs!": [_ENTRY], "forced": _FORCED}]}
_SAID = {"role": "assistant", "content": str, "reasoning_content": str}
_CALL_CHANGE = {
    **{"index!": int, "id": str, "type": "function"},
    "function!": {"name": str, "arguments!": str},
}
CHAT: dict[str, Any] = {
    "body": {
        "messages!": MESSAGES,
        **PROMPT_OPTIONS,
        **_SHARED,
        **dict.fromkeys(("max_completion_tokens", "top_logprobs"), int),
        **dict.fromkeys(("logprobs", "parallel_tool_calls"), bool),
        **dict.fromkeys(("separate_reasoning", "stream_reasoning"), bool),
    },
    "example": {"messages": [{"role": "user", "content": "Name a tree."}], "max_tokens": 8},
    "reply": _reply(
        "chat.completion",
        {"message!": {**_SAID, "tool_calls": [_CALL]}, "logprobs": _CHAT_LOGPROBS},
    ),
    "events": _reply(
        "chat.completion.chunk",
        {
            "delta!": {**_SAID, "tool_calls": [_CALL_CHANGE], "hidden_states": [float]},
            "logprobs": _CHAT_LOGPROBS,
        },
    ),
}

_LOGPROBS = {
    "tokens!": [str],
    "token_logprobs!": [(float, None)],
    "top_logprobs!": [(dict, None)],
    "text_offset!": [int],
}
_COMPLETION = _reply("text_completion", {"text!": str, "logprobs": _LOGPROBS})
COMPLETIONS: dict[str, Any] = {
    "body": {
        "prompt!": (str, [int], [str], [[int]]),
        **_SHARED,
        **dict.fromkeys(("image_data", "video_data"), noted(object, "As on /generate.")),
        "echo": bool,
        "logprobs": int,
    },
    "example": {"prompt": "Oaks grow", "max_tokens": 8},
    "reply": _COMPLETION,
    "events": _COMPLETION,
}
