"""Loads the processors in the settings: `[name=]module:Class` or `[name=]file.py:Class`."""

import atexit
import importlib
import runpy
import shutil
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings
from sapwood.worker.sampling.processors.base import CustomLogitProcessor, defined_processors
from sapwood.worker.sampling.processors.builtin import BUILT_IN


def load_processors(settings: ModelSettings) -> dict[str, CustomLogitProcessor]:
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


def entries_of(keywords: Mapping[str, Any]) -> list[str]:
    """The entries for settings whose `custom_logit_processors` may hold classes and instances.

    SGLang's programs name none, and only turn the feature on: they get those defined so far.
    """
    given = keywords.get("custom_logit_processors") or []
    processors = [*given] if isinstance(given, list | tuple) else [given]
    if not processors and keywords.get("enable_custom_logit_processor"):
        processors = [each for each in defined_processors() if each not in BUILT_IN]
    return [each if isinstance(each, str) else _saved(each) for each in processors]


def _saved(processor: object) -> str:
    """Another process cannot import a class from a script or a notebook.

    It is the caller's own code, so it is saved by value, as a private file that the worker runs.
    A worker that restarts runs it again, so it stays until this process exits.
    """
    folder = tempfile.mkdtemp(prefix="sapwood-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    (file := Path(folder) / "processor.py").write_text(_source_of(processor))
    return f"{file}:processor"


def _source_of(processor: object) -> str:
    import cloudpickle

    return (
        "import pickle, sys\n"
        f"sys.path += {[str(folder) for folder in sys.path]!a}\n"
        f"processor = pickle.loads({cloudpickle.dumps(processor)!r})\n"
    )
