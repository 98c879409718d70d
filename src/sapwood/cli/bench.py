"""`sapwood bench`."""

import argparse
import asyncio
import dataclasses
import math
import secrets
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from sapwood.bench import workloads
from sapwood.bench.report import Report
from sapwood.bench.results import BenchError, Skipped
from sapwood.cli.flags import (
    FOR_LISTENING,
    FOR_THE_API,
    add_settings_flags,
    client_key,
    given_settings,
    undrafted_settings,
)
from sapwood.cli.sockets import allow_many_sockets
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ServerArgs, flag_of, options

_UNIFORM_SIZES = {"num_requests": 256, "input_len": 512, "output_len": 256}
_OFFLINE_ONLY = ("runs", "profile")
_ONLINE_ONLY = ("rate", "concurrency", "no_stream", "api_key", "vocab_size", "request_timeout")
# SGLang's load generator takes --host and --port in place of --url, so these are refused.
_SERVER_ONLY = {*FOR_LISTENING, *FOR_THE_API} - {"api_key"}
_DEFAULT_RUNS = 3
_DEFAULT_TIMEOUT_S = 3600.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count: dict[str, Any] = {"type": _positive(int), "metavar": "N"}
    work = parser.add_argument_group("the work")
    work.add_argument(
        "--workloads",
        metavar="NAMES",
        help=f"Some of {', '.join(workloads.NAMES)}, or sizes such as 64x512+128 (requests x "
        f"input + output), joined by commas. [{','.join(workloads.DEFAULT_NAMES)}]",
    )
    for name, default in _UNIFORM_SIZES.items():
        work.add_argument(flag_of(name), **count, help=f"For a uniform workload. [{default}]")
    work.add_argument("--json", type=Path, metavar="FILE", help="Also write the results here.")

    offline = parser.add_argument_group("offline")
    offline.add_argument("--runs", **count, help=f"Timed runs of each workload. [{_DEFAULT_RUNS}]")
    offline.add_argument("--profile", action="store_true", help="Add a run under the profiler.")

    online = parser.add_argument_group("against a server")
    online.add_argument(
        "--url", help="An OpenAI-compatible server. MODEL and --api-key are for it."
    )
    pace = online.add_mutually_exclusive_group()
    pace.add_argument("--rate", type=_positive(float), metavar="X", help="Requests a second.")
    pace.add_argument("--concurrency", **count, help="Requests in flight. [all at once]")
    online.add_argument("--no-stream", action="store_true", help="Ask for whole replies.")
    online.add_argument(
        "--vocab-size", **count, help=f"Token ids stay below this. [{workloads.MAX_VOCAB_SIZE}]"
    )
    online.add_argument(
        "--request-timeout",
        type=_positive(float),
        metavar="S",
        help=f"Seconds after which a request counts as failed. [{_DEFAULT_TIMEOUT_S:g}]",
    )
    add_settings_flags(parser)


def run(args: argparse.Namespace) -> int:
    """Returns 1 if any request failed, or if every workload was skipped."""
    _refuse_unused_flags(args)
    names = _workload_names(args)
    try:
        succeeded = _run_offline(args, names) if args.url is None else _run_online(args, names)
    except BenchError as error:
        raise StartupError(str(error)) from error
    return 0 if succeeded else 1


def _run_offline(args: argparse.Namespace, names: list[str]) -> bool:
    # Replies to random tokens repeat themselves, which would flatter drafts.
    settings = undrafted_settings(args)
    report = Report(args.json, names)
    if _is_only_a_shape(settings):
        print(f"{settings.model_path} has only a config: using random weights and no tokenizer")
        settings = dataclasses.replace(settings, load_format="dummy", skip_tokenizer_init=True)

    # These load torch, which --help and --url do without.
    from sapwood.bench import offline
    from sapwood.bench.ceilings import measure_ceilings
    from sapwood.models.config import read_config

    config = read_config(settings.split()[1])
    report.describe(
        f"Model     {settings.model_path} ({config.num_parameters / 1e9:.2f} B parameters)",
        settings={
            option.name: getattr(settings, option.name)
            for option in options()
            if getattr(settings, option.name) != option.default
        },
    )
    ceilings = measure_ceilings(settings.device, settings.base_gpu_id)
    report.describe(
        f"Ceilings  {ceilings.bytes_per_s / 1e9:,.0f} GB/s, {ceilings.flops / 1e12:.3g} TFLOP/s "
        f"({ceilings.device_name})",
        ceilings=ceilings._asdict(),
    )
    engine, first_reply_s = offline.start_engine(settings)
    with engine:
        report.describe(
            f"Start     {first_reply_s:.1f} s to the first reply", first_reply_s=first_reply_s
        )
        runs, num_measured = args.runs or _DEFAULT_RUNS, 0
        for name in names:
            result = offline.measure(
                engine, name, config, ceilings, runs=runs, profile=args.profile
            )
            report.add(result)
            num_measured += not isinstance(result, Skipped)
    return num_measured > 0


def _run_online(args: argparse.Namespace, names: list[str]) -> bool:
    import uvloop

    from sapwood.bench import online
    from sapwood.bench.http import Endpoint

    given, timeout_s = given_settings(args), args.request_timeout or _DEFAULT_TIMEOUT_S
    try:
        endpoint = Endpoint(args.url, client_key(given), timeout_s)
    except ValueError as error:
        raise StartupError(f"--url: {error}") from error
    report = Report(args.json, names)
    allow_many_sockets()
    pace = {"rate": args.rate, "concurrency": args.concurrency, "streams": not args.no_stream}
    failures = []
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        model = runner.run(online.find_model(endpoint, given.get("model_path") or None))
        report.describe(
            f"Model     {model.id!r} at {args.url}", model=model.id, url=args.url, **pace
        )
        for name in names:
            seed = secrets.randbits(32)  # prompts that the server never saw stand in for a flush
            work = workloads.build(name, args.vocab_size or workloads.MAX_VOCAB_SIZE, seed)
            if model.max_model_len and work.longest > model.max_model_len:
                report.add(Skipped.too_long(name, work.longest, model.max_model_len))
                continue
            result = runner.run(online.load(endpoint, model.id, name, work, **pace))
            report.add(result)
            failures.append(result.num_failed)
    return bool(failures) and not any(failures)


def _refuse_unused_flags(args: argparse.Namespace) -> None:
    given = given_settings(args)
    changed = [each.name for each in options() if given.get(each.name) not in (None, each.default)]
    if args.url is not None:
        unused = [name for name in _OFFLINE_ONLY if getattr(args, name)]
        unused += [name for name in changed if name not in ("model_path", "api_key")]
        problem = "has no effect with --url: drop it"
    elif unused := [name for name in changed if name in _SERVER_ONLY]:
        problem = "is a server's flag, and bench starts none: drop it, or name a server with --url"
    else:
        unused, problem = [name for name in _ONLINE_ONLY if getattr(args, name)], "needs --url"
    if unused:
        raise StartupError(f"{flag_of(unused[0])} {problem}")


def _workload_names(args: argparse.Namespace) -> list[str]:
    names = [] if args.workloads is None else [name.strip() for name in args.workloads.split(",")]
    if any(getattr(args, name) for name in _UNIFORM_SIZES):
        sizes = {name: getattr(args, name) or size for name, size in _UNIFORM_SIZES.items()}
        names.append(workloads.uniform_name(**sizes))
    for name in names:
        try:
            workloads.check_name(name)
        except ValueError as error:
            raise StartupError(f"--workloads: {error}") from error
    return names or list(workloads.DEFAULT_NAMES)


def _is_only_a_shape(settings: ServerArgs) -> bool:
    folder = Path(settings.model_path).expanduser()
    return (
        settings.load_format in ("auto", "dummy")
        and settings.tokenizer_path == settings.model_path
        and folder.is_dir()
        and [path.name for path in folder.glob("[!.]*")] == ["config.json"]
    )


def _positive(kind: type[float]) -> Callable[[str], float]:
    def parse(text: str) -> float:
        with suppress(ValueError):
            if 0 < (value := kind(text)) < math.inf:
                return value
        noun = "integer" if kind is int else "number"
        raise argparse.ArgumentTypeError(f"must be a positive {noun}, not {text!r}")

    return parse
