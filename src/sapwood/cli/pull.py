"""`sapwood pull`."""

import argparse

from sapwood.cli.flags import flag_errors
from sapwood.cli.hub_cache import add_cache_flag, models_in, scan
from sapwood.models.checkpoint import Checkpoint
from sapwood.models.gguf.files import split_tag
from sapwood.models.pulling import pull
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [MODEL ...] [flags]"
    parser.add_argument("models", nargs="+", metavar="MODEL", help="A hub id, with any GGUF tag.")
    parser.add_argument("--revision", help="A branch, tag or commit. By default, main.")
    parser.add_argument("--load-format", help="`pt` takes pytorch_model.bin, not safetensors.")
    add_cache_flag(parser)


def run(args: argparse.Namespace) -> int:
    given = {name: getattr(args, name) for name in ("revision", "load_format", "download_dir")}
    for name in args.models:
        with flag_errors():
            settings = ModelSettings(name, **given)
        if Checkpoint.of(settings).path.exists():
            raise StartupError(f"{name} is on this machine already, and no hub id")
        pull(settings)  # the hub's client shows each file's progress
        repo, _ = split_tag(name)
        print(f"{repo}: {models_in(scan(args.download_dir))[repo].size_on_disk_str} in the cache")
    return 0
