"""`sapwood rm`."""

import argparse
import shutil

from sapwood.cli.hub_cache import add_cache_flag, models_in, scan
from sapwood.protocol.errors import StartupError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [MODEL ...] [flags]"
    parser.add_argument("models", nargs="+", metavar="MODEL", help="As `sapwood list` shows it.")
    add_cache_flag(parser)


def run(args: argparse.Namespace) -> int:
    cached = models_in(scan(args.download_dir))
    for name in args.models:  # all of them, or none
        if name not in cached:
            raise StartupError(f"{name} is not in the cache: see `sapwood list`")
    for name in dict.fromkeys(args.models):
        # Not by its revisions: a fork has the same commits, and the hub's client might take that.
        try:
            shutil.rmtree(cached[name].repo_path)
        except OSError as error:
            raise StartupError(f"cannot delete all of {name}: {error}") from None
        print(f"{name}: deleted {cached[name].size_on_disk_str}")
    return 0
