"""A chat in the terminal. Replies alone go to standard output, so that they can be piped."""

import io
import json
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

from sapwood.lang.backend.http import HttpClient

_HINT = "Ctrl-C stops a reply, /clear starts afresh, and Ctrl-D or /exit leaves."
# What a model or a server writes must not steer the terminal.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_UNDECODED = re.compile(r"[\udc80-\udcff]")
_MAX_MESSAGE_CHARACTERS = 500


class TerminalChat:
    def __init__(
        self, connection: HttpClient, key: str | None, fields: dict[str, Any], system: str | None
    ) -> None:
        """`fields` go in every request."""
        self._connection = connection
        self._key = key
        self._fields = fields | {"stream": True, "stream_options": {"include_usage": True}}
        self._opening = [{"role": "system", "content": system}] if system else []
        self._turns: list[dict[str, str]] = []
        self._is_live = sys.stdin.isatty()

    def hold(self) -> int:
        """Returns the exit status. Where nobody is typing, the first failure ends it."""
        if self._is_live:
            _aside(f"{self._fields['model']}\n{_HINT}\n")
        for line in self._lines():
            if line in ("/exit", "/quit"):
                break
            if line == "/help":
                _aside(f"{_HINT}\n")
                continue
            if line == "/clear":
                self._turns.clear()
                continue
            try:
                self._answer(line)
            except BrokenPipeError:  # from our own output: the server's come as ConnectionError
                raise
            except (OSError, RuntimeError, ValueError) as error:
                print("sapwood:", message_of(error, self._key), file=sys.stderr)
                if not self._is_live:
                    return 1
        return 0

    def _lines(self) -> Iterator[str]:
        if self._is_live:
            with suppress(ImportError):
                import readline  # noqa: F401 (it gives `input` editing and history)
        if isinstance(sys.stdin, io.TextIOWrapper):  # so that a bad byte spoils only its own line
            sys.stdin.reconfigure(errors="surrogateescape")
        has_prompt = self._is_live and sys.stdout.isatty()
        try:
            while True:
                if line := input("> " * has_prompt).strip():
                    yield line
        except EOFError:
            return
        finally:
            if has_prompt:
                print()

    def _answer(self, line: str) -> None:
        """A turn that fails is forgotten. One that is interrupted is kept as far as it got."""
        if _UNDECODED.search(line):
            raise ValueError(f"a line of the input is not valid {sys.stdin.encoding}: convert it")
        asked = {"role": "user", "content": line}
        pieces: list[str] = []
        body = self._fields | {"messages": [*self._opening, *self._turns, asked]}
        start_s, usage, is_cut, is_reasoning = time.monotonic(), None, False, False
        try:
            with closing(
                self._connection.events("/v1/chat/completions", self._key, body)
            ) as events:
                for event in events:
                    usage = event.get("usage") or usage
                    for choice in event.get("choices") or ():
                        is_cut = choice.get("finish_reason") in ("length", "abort")
                        delta = choice.get("delta") or {}
                        if thought := delta.get("reasoning_content"):
                            is_reasoning = True
                            _aside(thought)
                        if text := delta.get("content"):
                            _aside("\n" * (is_reasoning and not pieces))
                            pieces.append(text)
                            print(_CONTROL.sub("", text), end="", flush=True)
        except KeyboardInterrupt:
            if not self._is_live:
                raise
        finally:
            if pieces or self._is_live:
                print(flush=True)
        if pieces:
            self._turns += [asked, {"role": "assistant", "content": "".join(pieces)}]
        if self._is_live and usage:
            counted = f"{usage['completion_tokens']} tokens in {time.monotonic() - start_s:.1f} s"
            _aside(f"{counted}{', cut short' * is_cut}\n")


def message_of(error: Exception, key: str | None) -> str:
    """One line, from an error whose text may be the body of a reply to a request with `key`."""
    message = str(error)
    with suppress(ValueError, LookupError, TypeError):
        detail = json.loads(message)["error"]
        message = "the server refused that --api-key" if key else "the server needs its --api-key"
        if detail != "Unauthorized":
            message = str(detail["message"] if isinstance(detail, dict) else detail)
    return _CONTROL.sub("", " ".join(message.split()))[:_MAX_MESSAGE_CHARACTERS]


def _aside(text: str) -> None:
    text = _CONTROL.sub("", text)
    is_dim = text and sys.stderr.isatty() and not os.environ.get("NO_COLOR")
    print(f"\x1b[2m{text}\x1b[0m" if is_dim else text, end="", file=sys.stderr, flush=True)
