"""What `pull`, `list` and `rm` share: the Hugging Face cache."""

import argparse

from huggingface_hub import CachedRepoInfo, HFCacheInfo, scan_cache_dir
from huggingface_hub.errors import CacheNotFound

from sapwood.protocol.errors import StartupError


def add_cache_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--download-dir", metavar="FOLDER", help="By default, the hub's cache.")


def scan(folder: str | None) -> HFCacheInfo | None:
    """None if nothing has been downloaded yet."""
    try:
        return scan_cache_dir(folder)
    except CacheNotFound:
        return None
    except (ValueError, OSError) as error:
        raise StartupError(f"cannot read the cache: {error}") from None


def models_in(cache: HFCacheInfo | None) -> dict[str, CachedRepoInfo]:
    repos = cache.repos if cache else ()
    return {each.repo_id: each for each in repos if each.repo_type == "model"}
