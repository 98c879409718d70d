"""Checks chat messages and lays them out with a chat template."""

import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import jinja2

from sapwood.protocol.errors import RequestError, StartupError
from sapwood.text.sandbox import RESERVED_NAMES, Template

MAX_MESSAGES = 16_384
_ROLES = ("system", "developer", "user", "assistant", "tool")


class ChatTemplate:
    """Its text already holds BOS where the model wants one: encode it with no special tokens."""

    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        self._template = Template(source)
        self._named_tokens = named_tokens
        # Many templates drop, without a word, a message whose role they do not know.
        self._knows_developer = "'developer'" in source or '"developer"' in source
        self._unread_calls = [key for key in ("tool_calls", "function_call") if key not in source]

    @classmethod
    def load(
        cls,
        folder: Path,
        config: Mapping[str, Any],
        named_tokens: Mapping[str, str],
        file: str | None,
    ) -> Self | None:
        """The template in `file`, or else the checkpoint's own if it has one."""
        try:
            source = _read_file(Path(file)) if file else _checkpoint_source(folder, config)
            return None if source is None else cls(source, named_tokens)
        except (OSError, ValueError, jinja2.TemplateSyntaxError) as error:
            raise StartupError(
                f"cannot load the chat template of {file or folder} ({error}): "
                "pass a .jinja file as --chat-template"
            ) from error

    def render(
        self, messages: object, *, variables: object = None, continue_final_message: bool = False
    ) -> str:
        """Ends with the opening of the assistant's turn, or inside the last message if asked."""
        turns = self._checked(messages)
        end_mark = secrets.token_hex(16)
        if continue_final_message:
            if turns[-1]["role"] != "assistant":
                raise RequestError("continue_final_message", "needs a final assistant message")
            turns[-1]["content"] += end_mark

        arguments = {
            **self._named_tokens,
            "messages": turns,
            "tools": None,
            "documents": None,
            "add_generation_prompt": not continue_final_message,
        }
        variables = {} if variables is None else variables
        if not isinstance(variables, dict) or not all(isinstance(key, str) for key in variables):
            raise RequestError("chat_template_kwargs", "must be an object")
        if taken := variables.keys() & (arguments.keys() | RESERVED_NAMES):
            raise RequestError("chat_template_kwargs", f"cannot set {min(taken)}")
        try:
            text = self._template.render(variables | arguments)
        except Exception as error:  # a template can raise anything
            raise RequestError("messages", f"the chat template failed: {error!s:.300}") from None

        if continue_final_message:
            text, found, _ = text.partition(end_mark)
            if not found:
                raise RequestError("continue_final_message", "the template drops that message")
        return text

    def _checked(self, messages: object) -> list[dict[str, Any]]:
        if not isinstance(messages, list) or not 1 <= len(messages) <= MAX_MESSAGES:
            raise RequestError("messages", f"must be a list of 1 to {MAX_MESSAGES} messages")
        turns = []
        for index, message in enumerate(messages):
            where = f"messages[{index}]"
            if not isinstance(message, dict):
                raise RequestError(where, "must be an object with a role and content")
            role, content = message.get("role"), message.get("content")
            if role not in _ROLES:
                raise RequestError(f"{where}.role", f"must be one of {', '.join(_ROLES)}")
            if role == "developer" and not self._knows_developer:
                role = "system"
            if key := next(filter(message.get, self._unread_calls), None):
                problem = "this model's chat template would drop it: write the call as content"
                raise RequestError(f"{where}.{key}", problem)
            if content is None and role == "assistant":
                content = ""
            # Templates test whether a key is there, and clients send null for "not there".
            turn = {key: value for key, value in message.items() if value is not None}
            turns.append(turn | {"role": role, "content": _text_of(content, f"{where}.content")})
        return turns


def _text_of(content: object, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise RequestError(where, "must be a string or a list of text parts")
    for index, part in enumerate(content):
        is_text = isinstance(part, dict) and part.get("type") == "text"
        if not is_text or not isinstance(part.get("text"), str):
            raise RequestError(
                f"{where}[{index}]",
                'only text parts are supported: {"type": "text", "text": "..."}',
            )
    return "".join(part["text"] for part in content)


def _read_file(file: Path) -> str:
    if file.suffix not in (".jinja", ".jinja2", ".j2"):
        raise OSError("named and JSON templates are not supported")
    return file.read_text(encoding="utf-8-sig")


def _checkpoint_source(folder: Path, config: Mapping[str, Any]) -> str | None:
    if (file := folder / "chat_template.jinja").exists():
        return _read_file(file)
    source = config.get("chat_template")
    if isinstance(source, list) and all(isinstance(each, dict) for each in source):
        source = next(
            (each.get("template") for each in source if each.get("name") == "default"), None
        )
    if not isinstance(source, str | None):
        raise ValueError("chat_template is neither a string nor a list of named templates")
    return source
