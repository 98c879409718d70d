"""Shows results as they come: a table on stdout and, if asked for, a JSON file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from sapwood.bench.results import BenchError, Latency, OfflineResult, OnlineResult, Skipped
from sapwood.version import __version__

Result = OfflineResult | OnlineResult | Skipped

_MAX_REASONS_SHOWN = 5


class Report:
    """The file is rewritten after each result, so an interrupted run keeps what it measured."""

    def __init__(self, path: Path | None, names: Sequence[str]) -> None:
        self._path = path
        self._name_width = max(len(name) for name in ("Workload", *names))
        self._facts: dict[str, Any] = {"version": __version__}
        self._results: list[Result] = []
        self._has_header = False
        self._save()  # finds a bad path before any time is spent

    def describe(self, line: str, **facts: Any) -> None:
        print(line, flush=True)
        self._facts |= facts
        self._save()

    def add(self, result: Result) -> None:
        name = result.workload.ljust(self._name_width)
        if isinstance(result, Skipped):
            lines = [f"{name}  skipped: {result.skipped}"]
        elif isinstance(result, OfflineResult):
            lines = self._row(name, _offline_cells(result))
        else:
            lines = self._row(name, _online_cells(result)) + _online_notes(result)
        print(*lines, sep="\n", flush=True)
        self._results.append(result)
        self._save()

    def _row(self, name: str, cells: dict[str, str]) -> list[str]:
        """With the header, the first time."""
        titles = [title.rjust(9) for title in cells]
        values = [
            cell.rjust(len(title)) for title, cell in zip(titles, cells.values(), strict=True)
        ]
        lines = ["  ".join([name, *values])]
        if not self._has_header:
            self._has_header = True
            lines[:0] = ["", "  ".join(["Workload".ljust(self._name_width), *titles])]
        return lines

    def _save(self) -> None:
        if self._path is None:
            return
        content = msgspec.json.encode(self._facts | {"results": self._results})
        try:
            self._path.write_bytes(msgspec.json.format(content) + b"\n")
        except OSError as error:
            raise BenchError(f"--json: cannot write {self._path}: {error.strerror}") from error


def _offline_cells(result: OfflineResult) -> dict[str, str]:
    cells = {
        "Seconds": f"{result.seconds:.3f}",
        "Output tok/s": f"{result.output_tokens_per_s:,.1f}",
        "Total tok/s": f"{result.total_tokens_per_s:,.0f}",
        "Roofline s": "-" if result.roofline_s is None else f"{result.roofline_s:.3f}",
        "Share": "-" if result.roofline_share is None else f"{result.roofline_share:.1%}",
        "Hits": _hits(result),
    }
    if result.profile:
        idle_share = result.profile.idle_share
        cells["Device idle"] = "-" if idle_share is None else f"{idle_share:.1%}"
    return cells


def _online_cells(result: OnlineResult) -> dict[str, str]:
    return {
        "Failed": f"{result.num_failed}/{result.num_requests}",
        "Seconds": f"{result.seconds:.3f}",
        "Req/s": f"{result.requests_per_s:,.2f}",
        "Output tok/s": f"{result.output_tokens_per_s:,.1f}",
        "Hits": _hits(result),
        "First ms (p50/p99)": _milliseconds(result.first_token),
        "Between ms (p50/p99)": _milliseconds(result.between_tokens),
        "Longest gap": f"{1e3 * gaps.max_s:.1f}" if (gaps := result.between_tokens) else "-",
        "Whole ms (p50/p99)": _milliseconds(result.whole_reply),
    }


def _online_notes(result: OnlineResult) -> list[str]:
    notes = [f"  {count} failed: {reason}" for reason, count in result.failures.items()]
    if (num_more := len(notes) - _MAX_REASONS_SHOWN) > 0:
        notes[_MAX_REASONS_SHOWN:] = [f"  and {num_more} other reasons, which --json lists"]
    if result.num_without_usage:
        notes.append(f"  {result.num_without_usage} had no usage: each event counts as one token")
    return notes


def _hits(result: OfflineResult | OnlineResult) -> str:
    return f"{result.cached_tokens / max(1, result.input_tokens):.1%}"


def _milliseconds(latency: Latency | None) -> str:
    return f"{1e3 * latency.median_s:.1f} / {1e3 * latency.p99_s:.1f}" if latency else "-"
