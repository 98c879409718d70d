"""Loads the processors in the settings: `[name=]module:Class` or `[name=]file.py:Class`."""

import importlib
import runpy
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import Settings
from sapwood.worker.processors.base import CustomLogitProcessor
from sapwood.worker.processors.builtin import BUILT_IN


def load_processors(settings: Settings) -> dict[str, CustomLogitProcessor]:
    found: list[tuple[str, Any]] = []
    if settings.enable_custom_logit_processor:
        found += [(each.to_str(), each()) for each in BUILT_IN]
    for entry in settings.custom_logit_processors:
        name, _, place = entry.rpartition("=")
        try:
            processor = _load(place)
        except Exception as error:  # it is the operator's code, and may raise anything
            reason = f"{type(error).__name__}: {error}".partition("\n")[0]
            raise StartupError(f"--custom-logit-processors {entry}: {reason}") from error
        found.append((name or processor.to_str(), processor))
    return dict(found)


def _load(place: str) -> CustomLogitProcessor:
    home, _, name = place.rpartition(":")
    if not home:
        raise ValueError("must be module:Class or file.py:Class")
    names = runpy.run_path(home) if home.endswith(".py") else vars(importlib.import_module(home))
    processor = names[name]
    processor = processor() if isinstance(processor, type) else processor
    if not isinstance(processor, CustomLogitProcessor):
        raise TypeError(f"{name} is no CustomLogitProcessor")
    return processor


@contextmanager
def as_entries(processors: Iterable[Any]) -> Iterator[list[str]]:
    """Entries for a worker that starts meanwhile, given entries, classes or instances.

    A class in a script or a notebook cannot be imported by another process. It is the caller's
    own code, so it is saved by value in a private folder, as a file that the worker runs.
    """
    with ExitStack() as stack:
        entries = []
        for each in processors:
            if not isinstance(each, str):
                folder = stack.enter_context(tempfile.TemporaryDirectory())
                (file := Path(folder) / "processor.py").write_text(_source_of(each))
                each = f"{file}:processor"
            entries.append(each)
        yield entries


def _source_of(processor: object) -> str:
    import cloudpickle

    return (
        "import pickle, sys\n"
        f"sys.path += {[str(folder) for folder in sys.path]!a}\n"
        f"processor = pickle.loads({cloudpickle.dumps(processor)!r})\n"
    )
