"""`sapwood chat`."""

import argparse
import json
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sapwood.cli.conversation import TerminalChat, message_of
from sapwood.cli.flags import (
    add_reply_flags,
    add_settings_flags,
    client_key,
    flag_errors,
    given_settings,
)
from sapwood.lang.backend.http import HttpClient, StatusError
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import flag_of

_LISTED = ("device", "dtype", "quantization", "context_length", "chat_template", "api_key")
_PATIENCE_S = 24 * 3600  # for a download or a reply: someone is watching, and has Ctrl-C


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", help="Talk to this OpenAI-compatible server, and load no model.")
    add_reply_flags(parser)
    add_settings_flags(parser, _LISTED, lists_rest=False)
    parser.epilog = "To load a MODEL it also takes the flags that `sapwood serve --help` lists."


def run(args: argparse.Namespace) -> int:
    settings = given_settings(args)
    key = client_key(settings)
    sampling = {"temperature": args.temperature, "max_tokens": args.max_tokens}
    fields = {name: value for name, value in sampling.items() if value is not None}
    if args.url is None:
        with _own_server(settings) as (url, own_key):
            connection = HttpClient(url, _PATIENCE_S)
            fields["model"] = _model_of(connection, own_key)
            return TerminalChat(connection, own_key, fields, args.system).hold()

    if unused := settings.keys() - {"model_path", "api_key"}:
        raise StartupError(f"{flag_of(min(unused))}: has no effect with --url; drop one")
    try:
        connection = HttpClient(args.url.rstrip("/").removesuffix("/v1"), _PATIENCE_S)
    except ValueError as error:
        raise StartupError(str(error).replace("base_url", "--url", 1)) from None
    fields["model"] = settings.get("model_path") or _model_of(connection, key)
    return TerminalChat(connection, key, fields, args.system).hold()


@contextmanager
def _own_server(settings: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Its URL and key. It is for this user alone, and keeps nothing."""
    from sapwood.lang.backend.runtime import Runtime

    if not settings.get("model_path"):
        raise StartupError("name a MODEL to load, or a running server with --url")
    if str(settings["model_path"]).startswith(("http://", "https://")):
        raise StartupError("MODEL is an address: to talk to a running server, put --url before it")
    own = {"port": 0, "api_key": secrets.token_hex(), "disable_storage": True}
    keywords: dict[str, Any] = own | {"log_level": "warning"} | settings
    with flag_errors():
        runtime = Runtime(launch_timeout=_PATIENCE_S, **keywords)
    with runtime:
        if not runtime.endpoint.model_info["is_generation"]:
            raise StartupError("this model cannot generate: use sapwood serve to embed or rank")
        if not runtime.endpoint.model_info.get("chat_template"):
            raise StartupError("this model has no chat template: pass --chat-template")
        yield runtime.url, runtime.server_args.api_key[0]


def _model_of(connection: HttpClient, key: str | None) -> str:
    try:
        cards = json.loads(connection.call("GET", "/v1/models", key))["data"]
        return str(
            ([x for x in cards if "task" in x and x["task"] == "generate"] or cards)[0]["id"]
        )
    except (OSError, StatusError) as error:
        raise StartupError(message_of(error, key)) from None
    except (ValueError, LookupError, TypeError):
        raise StartupError("--url: that server lists no model at /v1/models") from None
