"""Structural tags: free text in which a trigger opens `begin`, a value and `end`."""

import json
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from sapwood.grammar.patterns import lark_regex
from sapwood.grammar.spelling import cut_at_special_tokens

# A model that writes a line break after a structure may be going on to another, or to the end.
_SPACE = r"/[ \n]{1,2}/?"

_Trigger = Annotated[str, Meta(min_length=1)]


class _Field(Struct, forbid_unknown_fields=True):
    """Between its ends is JSON of `schema`, or else text.

    That is one of `choices` or a match of all `patterns`. With neither, it is any text.
    """

    begin: str
    end: str
    schema: dict[str, Any] | bool | None = None
    choices: list[str] = []
    patterns: list[str] = []
    optional: bool = False

    def __post_init__(self) -> None:
        if self.schema is None and not self.end.strip():
            raise ValueError("text needs an end that is more than white space")


class _Structure(Struct, forbid_unknown_fields=True):
    begin: str
    end: str
    schema: dict[str, Any] | bool | None = None
    fields: list[_Field] | None = None
    separator: str = ""  # of its fields

    def __post_init__(self) -> None:
        if (self.schema is None) == (self.fields is None):
            raise ValueError("give either schema or fields")


class _StructureRun(Struct, forbid_unknown_fields=True):
    """The structures come together, and end the output."""

    begin: str = ""
    separator: str = ""
    end: str = ""


class _Tags(Struct, forbid_unknown_fields=True):
    structures: Annotated[list[_Structure], Meta(min_length=1)]
    triggers: list[_Trigger]
    type: Literal["structural_tag"] = "structural_tag"
    stop_after_first: bool = False
    run: _StructureRun | None = None
    first_triggers: list[_Trigger] = []  # that open a run only at the output's start
    otherwise: dict[str, Any] | bool | None = None  # a schema, whose JSON may be the whole output

    def __post_init__(self) -> None:
        if self.run is None and (self.first_triggers or not self.triggers):
            raise ValueError("without a run, give triggers and no first_triggers")


def tags_to_lark(given: object, special_ids: dict[str, int]) -> tuple[str, dict[str, object]]:
    """The grammar, less the rules of its JSON values, and the schemas of those by name."""
    try:
        tags = msgspec.convert(given, _Tags)
    except msgspec.ValidationError as error:
        shape = "{structures: [{begin, schema, end}], triggers}"
        raise ValueError(f"must be {shape} ({error})") from None
    writer = _TagWriter(special_ids)
    start = writer.start(tags)
    if tags.otherwise is not None:
        start += f" | {writer.value_of(tags.otherwise)}"
    return "\n".join([f"start: {start}", *writer.rules]), writer.schemas


class _TagWriter:
    def __init__(self, special_ids: dict[str, int]) -> None:
        self.rules = ["ANY: /(?s:.*)/"]
        self.schemas: dict[str, object] = {}
        self._special_ids = special_ids
        self._insides: dict[bytes, str] = {}  # structures may differ only in their ends
        self._texts: dict[tuple[str, str], str] = {}

    def start(self, tags: _Tags) -> str:
        run, triggers = tags.run or _StructureRun(), list(dict.fromkeys(tags.triggers))
        openers = [*triggers, *tags.first_triggers]
        rests = [f"{self._inside(each)} {self._spell(each.end)}" for each in tags.structures]
        firsts = [
            (run.begin + s.begin, rest) for s, rest in zip(tags.structures, rests, strict=True)
        ]
        for index, (begin, _) in enumerate(firsts if openers else ()):
            if sum(map(begin.startswith, openers)) != 1:
                problem = "must start with exactly one trigger"
                raise ValueError(f"the begin of structure {index} {problem}")
        for number, opener in enumerate(openers):
            if not any(begin.startswith(opener) for begin, _ in firsts):
                raise ValueError(f"trigger {number} starts no structure's begin")

        # Text never holds a trigger, not even one that is a special token and is spelled out.
        barred = [f"ANY {_quoted(each)} ANY" for each in triggers]
        barred += (rf"/\s*/ {_quoted(each)} ANY" for each in tags.first_triggers)
        self.rules += [f"TEXT: ANY & ~({' | '.join(barred)})"] * bool(barred)
        ways = [self._triggered(each, firsts) for each in triggers]
        ways += (
            f"{self._spell(begin)} {rest}"
            for begin, rest in firsts
            if not begin.startswith(tuple(triggers))
        )
        first = f"({' | '.join(ways)})"
        if not (tags.run or tags.stop_after_first):
            return f"{first}* TEXT"
        if not tags.stop_after_first:
            later = zip(tags.structures, rests, strict=True)
            another = " | ".join(f"{self._spell(s.begin)} {rest}" for s, rest in later)
            gap = self._spell(run.separator) if run.separator.strip() else _SPACE
            first += f" ({gap} ({another}))*"
        is_spaced = not (tags.stop_after_first or run.separator.strip())
        end = f"{_SPACE} {self._spell(run.end.lstrip())}" if is_spaced else self._spell(run.end)
        return f"{first} {end}{' | TEXT' * bool(barred)}"

    def _triggered(self, trigger: str, firsts: list[tuple[str, str]]) -> str:
        """Text, and then a structure that the trigger opens."""
        opened = [(begin, rest) for begin, rest in firsts if begin.startswith(trigger)]
        # The trigger's plain start ends the text. A special token ends it by itself.
        starts = (cut_at_special_tokens(begin, self._special_ids)[0] for begin, _ in opened)
        lead = min((start[: len(trigger)] for start in starts), key=len)
        text = self._lexeme(f"TEXT {_quoted(lead)}", is_lazy=lead == trigger)
        choices = " | ".join(f"{self._spell(begin[len(lead) :])} {rest}" for begin, rest in opened)
        return f"{text} ({choices})"

    def _inside(self, structure: _Structure) -> str:
        key = msgspec.json.encode((structure.schema, structure.fields, structure.separator))
        if key not in self._insides:
            self._insides[key] = (
                self.value_of(structure.schema)
                if structure.fields is None
                else self._fields(structure.fields, structure.separator)
            )
        return self._insides[key]

    def _fields(self, fields: list[_Field], separator: str) -> str:
        written = [f"{self._spell(each.begin)} {self._value(each)}" for each in fields]
        if not separator:
            pairs = zip(written, fields, strict=True)
            return self._rule(" ".join(f"({x}){'?' * each.optional}" for x, each in pairs))
        first = later = ""  # from a field on: with none before it, and with some
        for text, each in zip(written[::-1], fields[::-1], strict=True):
            skipped = f" | {first or _quoted('')}" * each.optional
            first = self._rule(f"{text} {later}{skipped}")
            later = self._rule(f"({self._spell(separator)} {text}){'?' * each.optional} {later}")
        return first

    def _value(self, field: _Field) -> str:
        """With the field's end."""
        if field.schema is not None:
            return f"{self.value_of(field.schema)} {self._spell(field.end)}"
        texts = [*map(_quoted, field.choices)]
        if texts and not field.patterns:
            return f"({' | '.join(texts)}) {self._spell(field.end)}"
        texts.append(f"({' & '.join(map(lark_regex, field.patterns)) or 'ANY'})")
        closing = field.end.rstrip()
        text = self._text(" | ".join(texts), closing)
        return f"{text} {self._spell(field.end[len(closing) :])}"

    def _text(self, admitted: str, closing: str) -> str:
        """Some text, up to and with the first `closing`."""
        if (admitted, closing) not in self._texts:
            plain, *rest = cut_at_special_tokens(closing, self._special_ids)
            text = f"(({admitted}) & ~(ANY {_quoted(closing.strip())} ANY)) {_quoted(plain)}"
            lexeme = self._lexeme(text, is_lazy=not rest)
            self._texts[admitted, closing] = f"{lexeme} {self._spell(''.join(rest))}"
        return self._texts[admitted, closing]

    def value_of(self, schema: object) -> str:
        self.schemas[name := f"schema_{len(self.schemas)}"] = schema
        return name

    def _rule(self, body: str) -> str:
        name = f"rule_{len(self.rules)}"
        self.rules.append(f"{name}: {body or _quoted('')}")
        return name

    def _lexeme(self, body: str, is_lazy: bool) -> str:
        name = f"text_{len(self.rules)}"
        self.rules.append(f"{name.upper()}: {body}\n{name}{'[lazy]' * is_lazy}: {name.upper()}")
        return name

    def _spell(self, text: str) -> str:
        ids = self._special_ids
        pieces = enumerate(cut_at_special_tokens(text, ids))
        return " ".join(f"<[{ids[x]}]>" if i % 2 else _quoted(x) for i, x in pieces if x)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
