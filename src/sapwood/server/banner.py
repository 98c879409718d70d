"""What a server prints once it has started: what it runs on, and a request to paste."""

import json
import shlex
from pathlib import Path
from typing import Any

from sapwood.engine.core import Core
from sapwood.protocol.settings import ServerSettings


def banner(server: ServerSettings, core: Core, elapsed_s: float) -> str:
    info, settings = core.info, core.settings
    backend = f"{info.attention_backend} attention, {info.sampling_backend} sampling"
    backend += ", CUDA graphs" * info.cuda_graphs + ", overlap" * info.overlap
    ranks = f", {settings.tp_size} ranks" * (settings.tp_size > 1)
    replicas = f"Replicas  {settings.dp_size} like this, {settings.load_balance_method}"
    return "\n".join(
        [
            f"Model     {settings.served_model_name} ({info.architecture}, {info.dtype})",
            f"Device    {info.device} ({info.device_name}){ranks}",
            f"Backend   {backend}",
            f"KV cache  {info.max_total_tokens:,} tokens, {info.max_request_tokens:,} a request",
            *[f"Drafts    {_drafts(core)}"] * (info.task == "generate"),
            *[replicas] * (settings.dp_size > 1),
            f"Storage   {_storage(server)}",
            f"Page      {server.url()}/",
            f"Try       {_curl_command(server, core)}",
            f"Ready at {server.url()} after {elapsed_s:.1f} s",
        ]
    )


def _drafts(core: Core) -> str:
    path, kind = core.settings.speculative_draft_model_path, core.info.draft_head
    if core.settings.speculative_algorithm == "none":
        return "none"
    if kind:
        return f"n-grams, and the {kind} head of {path or 'the model'}"
    return f"n-grams, and the model {path}" if path else "n-grams"


def _storage(settings: ServerSettings) -> str:
    if settings.disable_storage:
        return "none: no prompt is kept on disk"
    hours = settings.response_lifetime_hours
    until = f" for {hours:g} h" if hours else ""
    folder = Path(settings.file_storage_path).expanduser().absolute()
    return f"prompts are kept in {folder}: those of Responses{until}, and files and batches"


def _curl_command(server: ServerSettings, core: Core) -> str:
    """On one line. Where a key is needed it has the word KEY, since this goes to a log."""
    path, body = _request(core)
    words = ["curl", server.url() + path, "-H", "Content-Type: application/json"]
    if server.api_key:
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
