"""The request that the server offers for pasting, once it has started."""

import json
import shlex
from typing import Any

from sapwood.engine.core import Core


def curl_command(core: Core) -> str:
    """On one line. Where a key is needed it has the word KEY, since this goes to a log."""
    path, body = _request(core)
    words = ["curl", core.settings.url() + path, "-H", "Content-Type: application/json"]
    if core.settings.api_key:
        words += ["-H", "Authorization: Bearer KEY"]
    return shlex.join([*words, "-d", json.dumps(body)])


def _request(core: Core) -> tuple[str, dict[str, Any]]:
    prompt = {"text": "Oaks grow"} if core.tokenizer else {"input_ids": [1, 2, 3]}
    if core.info.task != "generate":
        return "/encode", prompt
    if core.tokenizer and core.chat_template:
        messages = [{"role": "user", "content": "Name a tree."}]
        return "/v1/chat/completions", {"messages": messages, "max_tokens": 32}
    return "/generate", prompt | {"sampling_params": {"max_new_tokens": 32}}
