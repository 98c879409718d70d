"""Reads the manual's pages and their fenced blocks."""

import re
import shlex
import textwrap
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

_FENCED = re.compile(r"(?ms)^( *)```(\w*)\n(.*?)^\1```$")


class Block(NamedTuple):
    language: str
    text: str


def blocks_of(page):
    found = _FENCED.findall(page.read_text())
    return [Block(language, textwrap.dedent(text)) for _, language, text in found]


def prose_of(page):
    return _FENCED.sub("", page.read_text())


def commands_of(block):
    """Each command of a shell block, as its text, without comments."""
    commands, pending = [], ""
    for line in block.text.replace("\\\n", " ").splitlines(keepends=True):
        pending += line
        try:
            words = shlex.split(pending, comments=True)
        except ValueError:  # a quotation goes on
            continue
        commands += [each.strip() for each in pending.split(" && ") if words]
        pending = ""
    assert not pending
    return commands


def sapwood_arguments(command):
    """What a command passes to `sapwood`, or None if it runs something else."""
    words = shlex.split(command, comments=True)
    while "|" in words and "sapwood" in words[words.index("|") :]:
        words = words[words.index("|") + 1 :]
    while re.match(r"\w+=", words[0]):
        del words[0]
    ends = [place for place, word in enumerate(words) if word in ("|", ">", "&")]
    words = words[: min(ends, default=None)]
    if words[:3] == ["python", "-m", "sapwood.launch_server"]:
        return ["serve", *words[3:]]
    return words[1:] if words[0] == "sapwood" else None
