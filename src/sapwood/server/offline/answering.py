"""Loads the model, and answers lines with it."""

import asyncio
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from sapwood.engine.api.progress import progress
from sapwood.protocol.settings import ModelSettings, ServerSettings
from sapwood.protocol.tenants import ANONYMOUS
from sapwood.server.catalog.catalog import Catalog
from sapwood.server.stored.lines import Line
from sapwood.server.stored.runner import BatchRunner, Endpoints, LineResult
from sapwood.storage.provenance import Provenance

_MAX_SHOWN_ERRORS = 10
_QUEUE_FACTOR = 4  # the scheduler orders what waits by shared prefix, so let it see ahead


@contextmanager
def loaded(settings: ModelSettings) -> Iterator[Catalog]:
    catalog = Catalog(
        ServerSettings(skip_server_warmup=True), [settings.replace(idle_timeout=None)]
    )
    try:
        catalog.open()
        yield catalog
    finally:
        catalog.shutdown()


def answer(
    catalog: Catalog,
    endpoints: Endpoints,
    lines: Iterator[Line],
    count: int,
    keep: Callable[[LineResult], None],
    made_with: Provenance | None = None,
) -> None:
    with progress(count, is_shown=True) as advance:

        async def settle(result: LineResult) -> None:
            keep(result)
            advance(result)

        runner = BatchRunner(catalog, endpoints, _QUEUE_FACTOR, made_with)
        asyncio.run(runner.run(lines, ANONYMOUS, settle))


def tell(message: str) -> None:
    print(message, file=sys.stderr)


def tell_errors(by_number: Mapping[int, str]) -> None:
    for number in sorted(by_number)[:_MAX_SHOWN_ERRORS]:
        tell(by_number[number])


def tally(noun: str, total: int, num_kept: int, unanswered: Mapping[str, int]) -> str:
    counts = f"{total - sum(unanswered.values()):,} of {total:,} {noun} answered"
    counts += f" ({num_kept:,} by an earlier run)" * bool(num_kept)
    return counts + "".join(f", {count:,} {how}" for how, count in unanswered.items() if count)
