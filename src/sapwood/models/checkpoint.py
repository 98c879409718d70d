"""Finds a model's files, in a folder or on the Hugging Face Hub. Loads no torch."""

import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sapwood.protocol.errors import StartupError

_QUIET_S = 1.0  # a fetch that the cache answers ends sooner, and so shows no progress bars


def fetch(
    name: str, patterns: Sequence[str], *, revision: str | None, download_dir: str | None
) -> Path:
    """The folder `name`, or the one that holds the hub model's files that match `patterns`.

    A pattern that matches nothing is no error: the caller looks for what it needs.
    """
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise StartupError(f"{name} is a file: give the folder that holds it")
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise StartupError(f"the folder {name} does not exist")
    return _download(name, patterns, revision, download_dir)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {first_line(error)}") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return content


def first_line(error: BaseException) -> str:
    """Another library's message, cut to fit in one of ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _download(
    name: str, patterns: Sequence[str], revision: str | None, download_dir: str | None
) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        # When the hub is out of reach, this answers from its cache.
        folder = snapshot_download(
            name,
            allow_patterns=list(patterns),
            revision=revision,
            cache_dir=download_dir,
            tqdm_class=_late_progress_bar(),
        )
    except errors.GatedRepoError as error:
        raise StartupError(
            f"{name} is gated: accept its terms on the Hugging Face Hub, then set HF_TOKEN"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise StartupError(f"{name} has no revision {revision!r}: check --revision") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise StartupError(
            f"{name} is neither a folder nor a model on the Hugging Face Hub: "
            "check the name, or set HF_TOKEN if it is private"
        ) from error
    except Exception as error:  # the hub client's HTTP library, and so its errors, vary by release
        reason = first_line(error.__cause__ or error)
        raise StartupError(
            f"{name} is not a folder, is not fully cached, and cannot be downloaded: {reason}"
        ) from error
    return Path(folder)


def _late_progress_bar() -> Any:
    from huggingface_hub.utils.tqdm import tqdm

    visible_from = time.monotonic() + _QUIET_S

    class LateBar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"leave": False})  # type: ignore[no-untyped-call]

        def display(self, *args: Any, **options: Any) -> Any:
            return time.monotonic() > visible_from and super().display(*args, **options)

    return LateBar
