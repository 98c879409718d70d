"""Finds a model's files, in a folder or on the Hugging Face Hub. Loads no torch."""

import hashlib
import json
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import Settings

_HUB_TIMEOUT_S = 10.0  # after which the cache answers
_PARALLEL_DOWNLOADS = 8
_QUIET_S = 1.0  # a fetch that the cache answers ends sooner, and so shows no progress bars


def fetch(
    name: str, patterns: Sequence[str], *, revision: str | None, download_dir: str | None
) -> Path:
    """The folder `name`, or the one that holds the hub model's files that match `patterns`.

    A pattern that matches nothing is no error: the caller looks for what it needs.
    """
    if _is_on_hub(name):
        return _download(name, patterns, revision, download_dir)
    return Path(name).expanduser()


def fetch_pinned(settings: Settings, patterns: Sequence[str], name: str | None = None) -> Path:
    """`fetch`, by default of the model. A hub model's commit is the one that was first read."""
    name = name or settings.model_path
    if name not in settings.commits and _is_on_hub(name):
        # --revision names a commit of the model's repository, and of no other.
        revision = settings.revision if name == settings.model_path else None
        # By its name, so that the cache knows where that leads once there is no network.
        folder = _download(name, patterns, revision, settings.download_dir)
        settings.commits[name] = folder.name
        return folder
    revision = settings.commits.get(name)
    return fetch(name, patterns, revision=revision, download_dir=settings.download_dir)


def stamp_of(folder: Path) -> str:
    """Changes when its weights are written again. A trainer's logs beside them do not count."""
    files = sorted(each for kind in ("*.safetensors", "*.bin") for each in folder.glob(kind))
    marks = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return hashlib.sha256(repr(marks).encode()).hexdigest()


def read_any_json(path: Path) -> object:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {first_line(error)}") from error


def read_json(path: Path) -> dict[str, Any]:
    if not isinstance(content := read_any_json(path), dict):
        raise StartupError(f"{path} must hold a JSON object")
    return content


def first_line(error: BaseException) -> str:
    """Another library's message, cut to fit in one of ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _is_on_hub(name: str) -> bool:
    """Otherwise it is a folder."""
    path = Path(name).expanduser()
    if path.is_dir():
        return False
    if path.exists():
        raise StartupError(f"{name} is a file: give the folder that holds it")
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise StartupError(f"the folder {name} does not exist")
    return True


def _download(
    name: str, patterns: Sequence[str], revision: str | None, download_dir: str | None
) -> Path:
    from huggingface_hub import errors

    try:
        return _snapshot(name, patterns, {"revision": revision, "cache_dir": download_dir})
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


def _snapshot(name: str, patterns: Sequence[str], where: dict[str, Any]) -> Path:
    """File by file, as transformers does: not every mirror lists a commit's tree, which
    `snapshot_download` needs."""
    import huggingface_hub as hub

    try:
        info = hub.model_info(name, revision=where["revision"], timeout=_HUB_TIMEOUT_S)
    except hub.errors.RevisionNotFoundError:
        raise
    except Exception as error:
        try:
            return Path(hub.snapshot_download(name, local_files_only=True, **where))
        except hub.errors.LocalEntryNotFoundError:
            raise error from None

    def folder_with(file: str) -> Path:
        path = hub.try_to_load_from_cache(name, file, **where)
        if not isinstance(path, str) or info.sha not in Path(path).parts:
            path = hub.hf_hub_download(name, file, tqdm_class=_late_progress_bar(), **where)
        return Path(path).parents[file.count("/")]

    files = [each.rfilename for each in info.siblings or ()]
    wanted = [file for file in files if any(fnmatch(file, pattern) for pattern in patterns)]
    with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
        # Only a file tells where the folder is.
        return list(pool.map(folder_with, wanted or ["config.json"]))[-1]


def _late_progress_bar() -> Any:
    from huggingface_hub.utils.tqdm import tqdm

    visible_from = time.monotonic() + _QUIET_S

    class LateBar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"leave": False})  # type: ignore[no-untyped-call]

        def display(self, *args: Any, **options: Any) -> Any:
            return time.monotonic() > visible_from and super().display(*args, **options)

    return LateBar
