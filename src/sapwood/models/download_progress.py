"""Tells the log how far a download is, since the hub's own bars show only on a terminal."""

import logging
import sys
import time
from typing import Any

from huggingface_hub.utils.tqdm import tqdm

logger = logging.getLogger("sapwood.models.hub")

LINE_EVERY_S = 10.0
_MB = 1e6


def progress_of(name: str, file: str) -> type[tqdm]:
    """Says that the file is on its way. Its bars, of which it may have two, share their turns."""
    logger.info("Downloading %s of %s", file, name)
    line_s = time.monotonic()

    class LoggedBar(tqdm):
        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            super().__init__(*arguments, **keywords)  # type: ignore[no-untyped-call]
            self._num_bytes = keywords.get("initial", 0)  # a hidden bar does not count

        def update(self, n: float | None = 1) -> Any:
            nonlocal line_s
            self._num_bytes += n or 0
            is_due = time.monotonic() - line_s >= LINE_EVERY_S
            if is_due and self.total and not sys.stderr.isatty():
                line_s, sizes = time.monotonic(), (self._num_bytes / _MB, self.total / _MB)
                logger.info("Downloading %s of %s: %.0f of %.0f MB", file, name, *sizes)
            return super().update(n)

    return LoggedBar
