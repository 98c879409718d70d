"""Downloads from the Hugging Face Hub. Its client is imported only then."""

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

from sapwood.models.config_files import first_line
from sapwood.protocol.errors import StartupError

logger = logging.getLogger(__name__)

_HUB_TIMEOUT_S = 10.0  # after which the cache answers
_PARALLEL_DOWNLOADS = 8


class Snapshot(NamedTuple):
    """One commit, in the cache."""

    folder: Path  # which is named after it
    files: tuple[str, ...] = ()  # all that the hub has of it, or none if the hub was out of reach

    def holds(self, patterns: Sequence[str]) -> bool:
        """Whether all that match are here, so that nothing need be asked of the hub."""
        wanted = _matching(self.files, patterns)
        is_known = bool(self.files) and self.folder.is_dir()
        return is_known and all((self.folder / file).is_file() for file in wanted)


def download(
    name: str, patterns: Sequence[str], revision: str | None, download_dir: str | None
) -> Snapshot:
    """With the files that match."""
    with _explained(name, revision):
        return _snapshot(name, patterns, {"revision": revision, "cache_dir": download_dir})


def list_files(name: str, revision: str | None, download_dir: str | None) -> list[str]:
    """All of a commit's or, if the hub is out of reach, those that are cached."""
    import huggingface_hub as hub

    with _explained(name, revision):
        try:
            info = hub.model_info(name, revision=revision, timeout=_HUB_TIMEOUT_S)
        except hub.errors.RevisionNotFoundError:
            raise
        except Exception as error:
            folder = _cached(name, [], {"revision": revision, "cache_dir": download_dir}, error)
            return sorted(str(x.relative_to(folder)) for x in folder.rglob("*") if x.is_file())
        return [each.rfilename for each in info.siblings or ()]


@contextmanager
def _explained(name: str, revision: str | None) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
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


def _snapshot(name: str, patterns: Sequence[str], where: dict[str, Any]) -> Snapshot:
    """File by file, as transformers does: not every mirror lists a commit's tree, which
    `snapshot_download` needs."""
    import huggingface_hub as hub

    try:
        info = hub.model_info(name, revision=where["revision"], timeout=_HUB_TIMEOUT_S)
    except hub.errors.RevisionNotFoundError:
        raise
    except Exception as error:
        return Snapshot(_cached(name, list(patterns), where, error))

    def folder_with(file: str) -> Path:
        path = hub.try_to_load_from_cache(name, file, **where)
        if not isinstance(path, str) or info.sha not in Path(path).parts:
            from sapwood.models.download_progress import progress_of

            path = hub.hf_hub_download(name, file, tqdm_class=progress_of(name, file), **where)
        return Path(path).parents[file.count("/")]

    files = tuple(each.rfilename for each in info.siblings or ())
    with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
        # Only a file tells where the folder is.
        *_, folder = pool.map(folder_with, _matching(files, patterns) or ["config.json"])
    return Snapshot(folder, files)


def _matching(files: Sequence[str], patterns: Sequence[str]) -> list[str]:
    return [file for file in files if any(fnmatch(file, pattern) for pattern in patterns)]


def _cached(name: str, patterns: list[str], where: dict[str, Any], error: Exception) -> Path:
    """`error` is why the hub did not answer."""
    import huggingface_hub as hub

    try:
        return Path(
            hub.snapshot_download(name, local_files_only=True, allow_patterns=patterns, **where)
        )
    except hub.errors.LocalEntryNotFoundError as lack:
        # Newer clients know what the commit holds. Whoever reads a file says if it is needed.
        if not (folder := getattr(lack, "snapshot_path", None)):
            raise error from None
        logger.warning("Using what is cached. %s", first_line(lack))
        return Path(folder)
