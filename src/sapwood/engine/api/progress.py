"""The progress bar of a batch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol


class Finished(Protocol):
    @property
    def completion_tokens(self) -> int: ...


@contextmanager
def progress(total: int, is_shown: bool) -> Iterator[Callable[[Finished | None], None]]:
    """Gives a function to call with each item as it finishes, or with None to count no tokens."""
    if not is_shown:
        yield lambda _: None
        return

    from rich import console, progress  # slow to import, and most calls show no bar

    bar = progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.description}"),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        refresh_per_second=4,
        redirect_stdout=False,
    )
    task = bar.add_task("", total=total)
    num_tokens = 0

    def advance(result: Finished | None) -> None:
        nonlocal num_tokens
        bar.advance(task)
        if result is not None:
            num_tokens += result.completion_tokens
            rate = num_tokens / max(bar.tasks[0].elapsed or 0.0, 1e-3)
            bar.update(task, description=f"{num_tokens:,} tokens, {rate:,.0f}/s")

    with bar:
        yield advance
