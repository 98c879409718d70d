"""`sapwood list`."""

import argparse

from sapwood.cli.hub_cache import add_cache_flag, models_in, scan
from sapwood.cli.table import print_table

_WEIGHTS = (".safetensors", ".bin")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [flags]"
    add_cache_flag(parser)


def run(args: argparse.Namespace) -> int:
    rows = []
    for name, repo in sorted(models_in(scan(args.download_dir)).items()):
        files = (file.file_name for revision in repo.revisions for file in revision.files)
        note = "" if any(each.endswith(_WEIGHTS) for each in files) else "no weights"
        rows.append([name, repo.size_on_disk_str, repo.last_modified_str, note])
    print_table(["MODEL", "SIZE", "DOWNLOADED", ""], rows)
    return 0
