"""What the command line asks of every row."""

import re
from dataclasses import dataclass
from functools import cached_property

from sapwood.grammar.schemas import resolve
from sapwood.protocol.json import Json
from sapwood.storage.tables.table import PROMPT_COLUMN

# `{name}` or `{{ name }}`. Other braces, such as those of an example in JSON, are text.
_PLACEHOLDER = re.compile(r"""(?<!\\)\{\{([^{}"\n]+)\}\}|(?<!\\)\{([^{}"'\n][^{}"\n]*)\}""")


@dataclass(frozen=True)
class RowTask:
    prompt_column: str | None = None
    template: str | None = None
    answer_column: str | None = None
    system: str | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    schema: Json | None = None

    @property
    def names_columns(self) -> bool:
        return (self.prompt_column, self.template) != (None, None)

    @property
    def settings(self) -> Json:
        """Those that were given, of what decides an answer beside its prompt, by flag."""
        values = {"--system": self.system, "--max-tokens": self.max_tokens}
        given: Json = values | {"--temperature": self.temperature, "--schema": self.schema}
        return {flag: value for flag, value in given.items() if value is not None}

    @property
    def columns(self) -> list[str]:
        """Those that make the prompt, in its order."""
        return self._pieces[1::2]

    @property
    def fields(self) -> list[str]:
        """Those of the schema, which become columns."""
        root = self.schema or {}
        shape = resolve(root.get("$ref"), root) or root
        return [*shape.get("properties", ())] if isinstance(shape, dict) else []

    def prompt(self, cells: list[str]) -> str:
        """From the text of each of `columns`, which is never read as a template itself."""
        pieces = self._pieces.copy()
        pieces[1::2] = cells
        return "".join(pieces).replace("\r\n", "\n")

    @cached_property
    def _pieces(self) -> list[str]:
        """Text and names of columns, by turns."""
        if self.template is None:
            return ["", PROMPT_COLUMN if self.prompt_column is None else self.prompt_column, ""]
        pieces, end = [], 0
        for match in _PLACEHOLDER.finditer(self.template):
            if name := (match[1] or match[2]).strip():
                pieces += [self.template[end : match.start()], name]
                end = match.end()
        pieces.append(self.template[end:])
        pieces[::2] = [text.replace("\\{", "{").replace("\\}", "}") for text in pieces[::2]]
        return pieces
