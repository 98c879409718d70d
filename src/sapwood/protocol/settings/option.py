"""One setting, as the keyword checks, the parser and the manual see it."""

import argparse
import json
import logging
import math
import re
from collections.abc import Mapping
from dataclasses import Field, dataclass, field
from types import NoneType, UnionType
from typing import Any, Self, get_args, get_origin

import msgspec

logger = logging.getLogger(__name__)

_KIND_NAMES: dict[type, str] = {
    str: "a string",
    int: "an integer",
    float: "a number",
    bool: "True or False",
    dict: "a JSON object",
}
_LIST_NAMES: dict[type, str] = {str: "a list of strings", int: "a list of integers"}
_METAVARS: dict[type, str] = {str: "TEXT", int: "N", float: "X", dict: "JSON"}
_SECRET = re.compile(r"[!-~]+")  # what an HTTP header carries unchanged
_SURROGATE = re.compile("[\ud800-\udfff]")  # stands for bytes that spell no text


@dataclass(frozen=True)
class Rule:
    """What a setting means, and which values of its type it takes."""

    help: str
    unset: str = ""  # what an empty default stands for
    aliases: tuple[str, ...] = ()  # other keywords, each with its own flag
    choices: tuple[str, ...] = ()
    synonyms: Mapping[str, str] = field(default_factory=dict)  # other spellings of choices
    absent: tuple[str, ...] = ()  # SGLang's choices that become the default, with a warning
    lacking: tuple[str, ...] = ()  # SGLang's choices that are refused
    instead: Mapping[str, str] = field(default_factory=dict)  # others' choice -> what to give
    at_least: float = -math.inf
    above: float = -math.inf
    at_most: float = math.inf
    secret: bool = False  # kept out of error messages and of `repr`
    guards: bool = False  # its default is the less safe value, so naming it with none is a slip
    no_effect: bool = False  # a tuning knob of SGLang's: accepted, with a warning
    unbuilt: bool = False  # of a feature that Sapwood lacks: only the default is accepted


def setting(default: Any, help: str, **rule: Any) -> Any:
    """Declares a field of a group of settings."""
    declared = Rule(help, **rule)
    return field(default=default, repr=not declared.secret, metadata={"rule": declared})


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def json_object(name: str, given: object) -> dict[str, Any]:
    """From a dict or its JSON. The result is a copy, which a message can carry."""
    try:
        value = msgspec.json.decode(given if isinstance(given, str) else json.dumps(given))
        msgspec.msgpack.encode(value)
    except (TypeError, ValueError, OverflowError, RecursionError, msgspec.DecodeError) as error:
        raise ValueError(f"{name}: must be a JSON object ({error})") from None
    if not isinstance(value, dict):
        raise ValueError(f"{name}: must be a JSON object, not {given!r}")
    return value


@dataclass(frozen=True)
class Option:
    name: str
    kind: type  # str, int, float, bool or dict
    is_list: bool  # of that kind; kept as a tuple
    default: Any
    rule: Rule

    @classmethod
    def of(cls, declared: Field[Any]) -> Self:
        kind: Any = declared.type
        if isinstance(kind, UnionType):
            (kind,) = set(get_args(kind)) - {NoneType}
        is_list = get_origin(kind) is tuple
        kind = get_args(kind)[0] if is_list else get_origin(kind) or kind
        return cls(declared.name, kind, is_list, declared.default, declared.metadata["rule"])

    @property
    def flags(self) -> list[str]:
        return [flag_of(name) for name in (self.name, *self.rule.aliases)]

    @property
    def metavar(self) -> str:
        return _METAVARS[self.kind]

    @property
    def values(self) -> str:
        """What it takes, in words."""
        rule = self.rule
        if rule.choices:
            return "one of " + ", ".join(rule.choices)
        if rule.secret:
            return f"{'strings' if self.is_list else 'a string'} of ASCII characters without spaces"
        kind = (_LIST_NAMES if self.is_list else _KIND_NAMES)[self.kind]
        bounds = [("at least", rule.at_least), ("above", rule.above), ("at most", rule.at_most)]
        limits = " and ".join(f"{word} {bound}" for word, bound in bounds if math.isfinite(bound))
        return f"{kind}, {limits}" if limits else kind

    def check(self, given: Any) -> Any:
        """Returns the value to keep, in its one spelling."""
        if self.kind is dict:
            return json_object(self.name, given)
        rule = self.rule
        is_sequence = self.is_list and isinstance(given, list | tuple)
        items = tuple(map(self._respell, given if is_sequence else [given]))
        value = items if self.is_list else items[0]

        if value in rule.absent:
            instead = self.default or rule.unset
            logger.warning("%s %s is not in Sapwood: using %s", self.flags[0], value, instead)
            return self.default
        if value in rule.lacking:
            raise ValueError(f"{self.name}: {given} is not in Sapwood yet: use {self.values}")
        if isinstance(value, str) and value in rule.instead:
            raise ValueError(f"{self.name}: in place of {given}, give {rule.instead[value]}")
        if rule.unbuilt and value != self.default and (value or self.default):
            fix = f"leave it at {self.default}" if self.default else "drop it"
            raise ValueError(f"{self.name}: this version of Sapwood {rule.help}: {fix}")
        if rule.unbuilt:
            return self.default
        if "" in items and value != self.default:  # most likely a variable that was never set
            raise ValueError(f"{self.name}: is empty: give it a value, or drop it")
        if not all(map(self._takes, items)):
            shown = "" if rule.secret else f", not {given!r}"
            raise ValueError(f"{self.name}: must be {self.values}{shown}")
        if rule.no_effect and value != self.default:
            logger.warning("%s has no effect. %s", self.flags[0], rule.help)
            return self.default
        return value

    def _respell(self, value: Any) -> Any:
        if self.kind is str and hasattr(value, "__fspath__"):
            return str(value)
        if self.kind is float and type(value) is int and abs(value) < 2**63:
            return float(value)
        if self.rule.choices and isinstance(value, str):
            return self.rule.synonyms.get(value.lower(), value.lower())
        return value

    def _takes(self, value: Any) -> bool:
        rule = self.rule
        kind: Any = self.kind
        if type(value) is not kind:  # exact, since True is an int
            return False
        if rule.secret:
            return bool(_SECRET.fullmatch(value))
        if isinstance(value, str):
            return value in rule.choices if rule.choices else not _SURROGATE.search(value)
        # Messages carry 64-bit numbers. The comparison also turns away NaN and infinities.
        fits = -(2**63) <= value < 2**63
        return bool(fits and rule.at_least <= value <= rule.at_most and value > rule.above)

    def add_flag(self, parser: "argparse._ActionsContainer", is_listed: bool = True) -> None:
        """The parser only converts. `check` judges the value, as it does for a keyword."""
        rule = self.rule
        text = rule.help.replace("`", "")
        if default := rule.unset.replace("`", "") or self.default:
            text += f" [{default}]"
        if rule.no_effect or rule.unbuilt or not is_listed:  # the manual lists them
            text = argparse.SUPPRESS
        shape: dict[str, Any]
        if self.kind is bool:
            shape = {"action": "store_true"}
        elif rule.choices:
            shape = {"metavar": "{" + ",".join(rule.choices) + "}"}
        else:
            convert = str if self.kind is dict else self.kind
            shape = {"type": convert, "metavar": self.metavar}
        if self.is_list:  # a repeated flag adds to the list
            shape |= {"nargs": "+" if rule.guards else "*", "action": "extend"}
        default = None if self.is_list else self.default
        parser.add_argument(*self.flags, default=default, help=text, **shape)
