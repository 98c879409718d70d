"""`sapwood serve`."""

import argparse
import logging
import os
from contextlib import nullcontext

from sapwood.cli.flags import add_settings_flags
from sapwood.cli.several import models_from_args
from sapwood.cli.sockets import allow_many_sockets
from sapwood.engine.environment import QUIET_THREADS
from sapwood.engine.replicas.child import head_start
from sapwood.protocol.errors import StartupError, WorkerError
from sapwood.protocol.logs import log_to_stderr
from sapwood.protocol.settings import ServerArgs

_FIRST = (
    *("host", "port", "api_key", "device", "dtype", "quantization"),
    *("context_length", "mem_fraction_static", "tp_size"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [MODEL ...] [flags]"
    add_settings_flags(parser, _FIRST)
    parser.add_argument(
        "more_models", nargs="*", metavar="MODEL ...", help="Others. Each then loads on first use."
    )


def run(args: argparse.Namespace) -> int:
    if is_json := vars(args).get("log_format") == "json":  # settings warn as they are read
        log_to_stderr("json")
    try:
        models = models_from_args(args)
        is_json = models[0].log_format == "json"  # a file may say so too
        _serve(models)
    except (StartupError, WorkerError) as error:
        if not is_json:
            raise
        logging.getLogger("sapwood").critical("%s", error)
        return 1
    return 0


def _serve(models: list[ServerArgs]) -> None:
    allow_many_sockets()
    os.environ.update(QUIET_THREADS | os.environ)
    is_lone = len(models) == models[0].tp_size == models[0].dp_size == 1
    with head_start() if is_lone else nullcontext():
        from sapwood.server.launch import run_server  # not for --help or a bad flag

        run_server(models)
