"""Reads the manual's pages and their fenced blocks."""

import re
import shlex
import textwrap
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

# All that tests/server/test_snippets.py leaves out: by page, text that marks a command or a whole
# block of another language, and the reason. It runs everything else, and fails on what it cannot.
EXCUSED = {
    "README.md": {"pip install .": "Run by .ci/run."},
    "serve.md": {"pip install .": "Run by .ci/run."},
    "agents.md": {
        "claude -p": "Another maker's agent, and it needs a model that calls tools.",
        "codex exec": "The same.",
        "opencode run": "The same.",
        "model_providers": "Only Codex reads it. It is parsed.",
        "autoupdate": "Only OpenCode reads it. It is parsed.",
        "pydantic_ai": "A large framework that the tests do not install. It is parsed.",
        "@ai-sdk/openai-compatible": "It needs Node and packages from npm.",
    },
    "retrieval.md": {"pip install langchain": "The extra `test` has installed them."},
    "deploying.md": {
        "pip ": "Run by tests/docs/test_installing.py.",
        "docker ": "It needs a daemon and a registry. The page says that it has never run.",
        "kubectl ": "It needs a cluster. The page says that it has never run.",
    },
    "parallel.md": {
        "--nnodes": "It needs 16 GPUs. tests/ranks runs the same flags between two networks.",
        "serve run": "Run by tests/cluster, in a network of its own.",
        "autoscaling_config": "It needs a cluster. The page says that autoscaling has never run.",
    },
    "performance.md": {"benchmarks/": "It takes minutes of a whole H100, and tests time nothing."},
    "architecture.md": {"->": "A diagram.", "device ": "A diagram."},
    "contributing.md": {
        "pip install -e": "Run by .ci/run, without -e.",
        "ruff ": "Run by .ci/run.",
        "mypy": "Run by .ci/run.",
        "lint-imports": "Run by .ci/run.",
        "pytest": "Run by .ci/run.",
    },
}

_FENCED = re.compile(r"(?ms)^( *)```(\w*)\n(.*?)^\1```$")


class Step(NamedTuple):
    """One shell command, or a whole block of another language."""

    language: str
    text: str
    file: str | None = None  # where the paragraph before it says to save it


def steps_of(page):
    steps, text = [], page.read_text()
    for found in _FENCED.finditer(text):
        language, block = found[2], textwrap.dedent(found[3])
        paragraph = text[: found.start()].rstrip().rpartition("\n\n")[2]
        if language == "sh":
            steps += [Step(language, command) for command in _commands_of(block)]
        else:
            saved = re.search(r"Save\s+this\s+as\s+`(.+?)`", paragraph)
            steps.append(Step(language, block, saved and saved[1]))
    return steps


def is_excused(page, step):
    return any(mark in step.text for mark in EXCUSED.get(page.name, ()))


def prose_of(page):
    return _FENCED.sub("", page.read_text())


def _commands_of(block):
    commands, pending = [], ""
    for line in block.replace("\\\n", " ").splitlines(keepends=True):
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
    return words[1:] if words[0] == "sapwood" else None
