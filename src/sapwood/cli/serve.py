"""`sapwood serve`."""

import argparse

from sapwood.cli.flags import add_settings_flags, settings_from_args
from sapwood.cli.sockets import allow_many_sockets

_FIRST = (
    *("host", "port", "api_key", "device", "dtype", "quantization", "cache_dir"),
    *("context_length", "mem_fraction_static", "tp_size"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings_flags(parser, _FIRST)


def run(args: argparse.Namespace) -> int:
    settings = settings_from_args(args)
    from sapwood.server.launch import launch_server  # not for --help or a bad flag

    allow_many_sockets()
    launch_server(settings)
    return 0
