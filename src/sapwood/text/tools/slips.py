"""Mends what models are known to get wrong in a call, where it takes the request's tools to tell.

The slips that markers alone can tell are each format's `slips`.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from sapwood.text.tools.values import listed_keys


def meant_name(name: str, schemas: Mapping[str, Any]) -> str:
    """A model may quote a name, or write it as another family does."""
    plain = name.strip("\"'").removeprefix("functions.")
    return plain if name not in schemas and plain in schemas else name


def name_and_key(text: str, schemas: Mapping[str, Any]) -> tuple[str, str] | None:
    """Of a tool and its first argument, with no tag between them."""
    parts = ((name, text[len(name) :].strip()) for name in schemas if text.startswith(name))
    return next(((name, key) for name, key in parts if key in listed_keys(schemas[name])), None)


def run_on_values(
    key: str, text: str, pair: str, unseen: list[str], is_closed: bool
) -> Iterator[tuple[str, str]]:
    """A value whose closing tag is missing or garbled runs on into the arguments after it.

    Gives each key and its value, which ends as in `pair`. `unseen` are the keys still to come.
    """
    before, _, after = pair.partition("$VALUE")
    closing = re.escape(after.strip()[:-1])
    gap, keys = "\n" * after.startswith("\n"), [each for each in unseen if each != key]
    garbled = rf"(?:{closing}(?:[\w/]{{0,16}}>)?\s{{0,4}})"
    opening = re.escape(before.strip()).replace("\\\n", r"\s{0,4}")
    start = 0
    if keys:
        opening = opening.replace(r"\$KEY", f"({'|'.join(map(re.escape, keys))})")
        for match in re.finditer(rf"\n?{garbled}?{opening}", text):
            if match[1] in keys:
                yield key, text[start : match.start()] + gap
                key, start = match[1], match.end()
                keys.remove(key)
    rest = text[start:]
    yield key, rest if is_closed else re.sub(rf"\n?{garbled}?\Z", "", rest, count=1) + gap
