"""`sapwood ps`."""

import argparse
import json

from sapwood.cli.conversation import message_of
from sapwood.cli.flags import client_key
from sapwood.cli.table import print_table
from sapwood.lang.backend.http import HttpClient, StatusError
from sapwood.protocol.errors import StartupError
from sapwood.protocol.json import Json
from sapwood.protocol.settings import ServerSettings

_PATIENCE_S = 30.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [flags]"
    usual = f"http://{ServerSettings.host}:{ServerSettings.port}"
    parser.add_argument("--url", default=usual, help="The server's. By default, %(default)s.")
    parser.add_argument("--api-key", metavar="KEY", help="Its key, if it has any.")


def run(args: argparse.Namespace) -> int:
    key = client_key({"api_key": [args.api_key]} if args.api_key else {})
    try:
        connection = HttpClient(args.url.rstrip("/").removesuffix("/v1"), _PATIENCE_S)
    except ValueError as error:
        raise StartupError(str(error).replace("base_url", "--url", 1)) from None
    try:
        cards = json.loads(connection.call("GET", "/v1/models", key))["data"]
        rows = [_row(card) for card in cards if not card["parent"]]
    except (OSError, StatusError) as error:
        raise StartupError(message_of(error, key)) from None
    except (ValueError, LookupError, TypeError):
        raise StartupError("--url: that server does not list its models as Sapwood does") from None
    print_table(["MODEL", "TASK", "STATE", "MEMORY", "CONTEXT", ""], rows)
    return 0


def _row(card: Json) -> list[str]:
    memory = card["memory_bytes"] and f"{card['memory_bytes'] / 2**30:.1f} GiB"
    context = card["max_model_len"] and f"{card['max_model_len']:,}"
    cells = card["id"], card["task"], card["state"], memory, context, card["error"]
    return [str(cell or "") for cell in cells]
