"""The shapes of Responses, for /openapi.json."""

from sapwood.server.http.description import noted

_TEXT = {"type!": ("input_text", "output_text"), "text!": str}
_IMAGE = {"type!": "input_image", "image_url!": str}
_CONTENT = (str, [(_TEXT, _IMAGE)])
_MESSAGE = {
    "type": "message",
    "role!": ("user", "assistant", "system", "developer"),
    "content!": _CONTENT,
}
_CALL = {"type!": "function_call", "call_id!": str, "name!": str, "arguments!": str}
_CALL_OUTPUT = {"type!": "function_call_output", "call_id!": str, "output!": _CONTENT}
_REASONING = {"type!": "reasoning", "content": [{"type!": "reasoning_text", "text!": str}]}
ITEM = (_MESSAGE, _CALL, _CALL_OUTPUT, _REASONING)

_SETTINGS = {
    "model": str,
    "instructions": str,
    "max_output_tokens": noted(int, "By default, all the room that is left.", minimum=0),
    "temperature": float,
    "top_p": float,
    "top_logprobs": int,
    "tools": [{"type!": "function", "name!": str, "description": str, "parameters": dict}],
    "tool_choice": ("auto", "none", "required", dict),
    "parallel_tool_calls": bool,
    "text": {"format": {"type!": ("text", "json_object", "json_schema"), "schema": dict}},
    "reasoning": {"effort": str},
    "previous_response_id": str,
    "store": bool,
    "background": bool,
    "metadata": dict,
}
REQUEST = noted(
    {"input": (str, [ITEM]), **_SETTINGS, "stream": bool, "include": [str]},
    "The sampling fields of /v1/chat/completions work here too.",
)
RESPONSE = {
    "id!": str,
    "object!": "response",
    "created_at!": int,
    "status!": ("in_progress", "completed", "incomplete", "failed", "cancelled"),
    "output!": [(_MESSAGE, _CALL, _REASONING)],
    "usage": {"input_tokens!": int, "output_tokens!": int, "total_tokens!": int},
    "error": {"code!": str, "message!": str},
    "incomplete_details": {"reason!": "max_output_tokens"},
    **_SETTINGS,
}
EVENT = {"type!": str, "sequence_number!": int, "delta": str, "item": dict, "response": RESPONSE}
