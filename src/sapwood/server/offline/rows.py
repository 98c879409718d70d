"""Answers the rows of a table, and writes them back with their answers."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

import msgspec

from sapwood.engine.core import Core
from sapwood.models.pinning import pin_commits
from sapwood.protocol.errors import StartupError, renamed
from sapwood.protocol.json import Json
from sapwood.protocol.schema import Positive
from sapwood.protocol.settings import ModelSettings
from sapwood.server.common.generating import tokenizer_of
from sapwood.server.offline.answering import answer, loaded, tally, tell, tell_errors
from sapwood.server.offline.bodies import REQUEST_FIELDS
from sapwood.server.offline.task import RowTask
from sapwood.server.openai.chat import ChatBody, ChatReplies
from sapwood.server.openai.completions import CompletionBody, CompletionReplies
from sapwood.server.openai.replies import OpenAIReplies
from sapwood.server.stored.lines import Line
from sapwood.server.stored.provenance import provenance_of
from sapwood.server.stored.runner import LineResult
from sapwood.storage.answers import RowAnswer, TableOutput, table_output
from sapwood.storage.tables import objects
from sapwood.storage.tables.table import (
    Columns,
    Table,
    cell_at,
    folded,
    free_name,
    text_of,
    unreadable,
)

_BASE_MAX_TOKENS = 256  # a model that was not taught to chat seldom ends by itself
_LIMIT_COLUMN = "max_tokens"
_OK, _CUT, _SKIPPED, _FAILED = "ok", "cut off", "skipped: the prompt is empty", "failed"


class _RowBody(msgspec.Struct):
    prompt: str
    max_tokens: int | None = None


def answer_rows(
    settings: ModelSettings,
    task: RowTask,
    table: Table,
    write: Callable[[Columns, BinaryIO], None],
    target: Path,
    overwrites: bool,
) -> int:
    """Returns how many rows failed."""
    bodies = list(_bodies_of(table, task))
    if not any(bodies):
        raise unreadable("no row has a prompt")
    names = _added_names(table, task)
    _tell_of_unused(table, task)
    errors: dict[int, str] = {}  # by place

    with table_output(target, overwrites) as output:
        settings = pin_commits(settings)  # so that what is recorded is what runs
        keys = list(_keys_of(bodies, [provenance_of(settings), task.settings]))

        def keep(result: LineResult) -> None:
            if result.problem:
                errors[result.line.number] = result.problem.message.partition(": ")[2]
            else:
                output.add(keys[result.line.number], _answer_in(result.record))

        left = [place for place, key in enumerate(keys) if key and not output.get(key)]
        if left:
            lines = (Line(x, "", url="row", body=msgspec.to_builtins(bodies[x])) for x in left)
            with loaded(settings) as catalog:
                if catalog.cores[0].info.task != "generate":
                    raise StartupError("this model cannot generate, so it cannot answer a table")
                endpoints = {"row": (_RowBody, partial(_prepare, task))}
                answer(catalog, endpoints, lines, len(left), keep)
        columns = _added_columns(task, keys, output, errors)
        output.replace(partial(write, dict(zip(names, columns, strict=True))))

    tell_errors({x: f"{table.unit} {table.numbers[x]}: {why}" for x, why in errors.items()})
    statuses = Counter(columns[-1])
    num_kept = len(keys) - statuses[_SKIPPED] - len(left)
    unanswered = {"without a prompt": statuses[_SKIPPED], "failed": len(errors)}
    counts = tally("rows", len(keys), num_kept, unanswered)
    tell(f"{counts}: {target}")
    if statuses[_CUT]:
        tell(f"Cut off, by --max-tokens or the context: {statuses[_CUT]:,}. See {names[-1]!r}.")
    return len(errors) + statuses[_CUT] * (task.schema is not None)


def _tell_of_unused(table: Table, task: RowTask) -> None:
    if table.title:
        tell(f"What stands above the header is a title, and is left out: {table.title[:80]!r}")
    used = {folded(name) for name in (_LIMIT_COLUMN, *task.columns)}
    for name in table.names:
        if name in {*REQUEST_FIELDS, "system"} and folded(name) not in used:
            tell(f"The column {name!r} is copied, and has no effect on the answers")


def _bodies_of(table: Table, task: RowTask) -> Iterator[_RowBody | None]:
    """None for a row in which the prompt's cells are empty."""
    places = [table.place_of(name) for name in task.columns]
    limit_place = table.place_of(_LIMIT_COLUMN) if table.places_of(_LIMIT_COLUMN) else None
    for number, row in zip(table.numbers, table.rows, strict=True):
        cells = [text_of(cell_at(row, place)) for place in places]
        limit = "" if limit_place is None else text_of(cell_at(row, limit_place)).strip()
        try:
            max_tokens = msgspec.convert(limit, Positive, strict=False) if limit else None
        except msgspec.ValidationError:
            problem = f"{_LIMIT_COLUMN} must be a whole number above 0, not {limit[:40]!r}"
            raise unreadable(f"{table.unit} {number}: {problem}") from None
        yield _RowBody(task.prompt(cells), max_tokens) if any(map(str.strip, cells)) else None


def _keys_of(bodies: list[_RowBody | None], made_with: list[Json]) -> Iterator[bytes]:
    """Whatever its place and its other cells. Rows that ask the same get a sample each."""
    common = hashlib.sha256(json.dumps([sorted(each.items()) for each in made_with]).encode())
    copies: Counter[bytes] = Counter()
    for body in bodies:
        digest = common.copy()
        digest.update(msgspec.json.encode(body))
        copies[asked := digest.digest()[:16]] += 1
        yield b"%b%d" % (asked, copies[asked]) if body else b""


def _prepare(task: RowTask, core: Core, row: _RowBody, tenant: str) -> OpenAIReplies:
    limit = row.max_tokens or task.max_tokens
    fields: Json = {"temperature": task.temperature, "json_schema": task.schema}
    with renamed({"messages": "prompt", "json_schema": "--schema"}):
        if core.chat_template:
            said = {"system": task.system, "user": row.prompt}
            messages = [{"role": role, "content": x} for role, x in said.items() if x is not None]
            body = ChatBody.read(fields | {"messages": messages, "max_tokens": limit})
            return ChatReplies(core, body.conversation(), tenant)
        text = f"{task.system}\n\n{row.prompt}" if task.system else row.prompt
        # This encoder makes no control token of a cell that spells one.
        (token_ids,) = core.encode("prompt", [text], encoder=tokenizer_of(core).controls)
        fields |= {"prompt": token_ids, "max_tokens": limit or _BASE_MAX_TOKENS}
        return CompletionReplies(core, CompletionBody.read(fields), tenant)


def _answer_in(record: bytes) -> RowAnswer:
    (choice,) = msgspec.json.decode(record)["response"]["body"]["choices"]
    text = choice["message"]["content"] if "message" in choice else choice["text"]
    return RowAnswer(text or "", is_cut=choice["finish_reason"] == "length")


def _added_names(table: Table, task: RowTask) -> list[str]:
    own = task.answer_column or "answer"
    taken = set(map(folded, table.distinct_names()))
    pairs = [(name, free_name(name, taken)) for name in (own, *task.fields)]
    for wanted, name in pairs:
        if name != wanted:
            tell(f"There is a column {wanted!r} already, so the new one is called {name!r}")
    return [*(name for _, name in pairs), free_name(f"{pairs[0][1]}_status", taken)]


def _added_columns(
    task: RowTask, keys: list[bytes], output: TableOutput, errors: dict[int, str]
) -> list[list[object]]:
    """The answer, each field of the schema, and the status."""
    fields = task.fields
    columns: list[list[object]] = [[] for _ in range(len(fields) + 2)]
    for place, key in enumerate(keys):
        text, value = None, None
        if found := output.get(key):
            text, status = found.text, _CUT if found.is_cut else _OK
            with suppress(ValueError):  # the answer's own column still has it all
                value = objects.decode(text) if fields else None
        else:
            status = f"{_FAILED}: {errors[place]}" if key else _SKIPPED
        values = (value.get(name) if isinstance(value, dict) else None for name in fields)
        for column, cell in zip(columns, [text, *values, status], strict=True):
            column.append(cell)
    return columns
