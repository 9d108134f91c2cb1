"""Progress reports: a bar on a terminal, and text lines in a log."""

import sys
import time
from collections.abc import Iterable, Iterator

LOG_INTERVAL_SECONDS = 10


def track_progress[Item](items: Iterable[Item], description: str, total: int) -> Iterator[Item]:
    """Yield ``items``, and report on standard error how many of ``total`` are done."""
    if sys.stderr.isatty():
        from rich import console, markup, progress

        yield from progress.track(items, markup.escape(description), total, console=console.Console(stderr=True))
        return
    last_report_time = time.monotonic()
    for done_count, item in enumerate(items, 1):
        yield item
        if done_count == total or time.monotonic() - last_report_time >= LOG_INTERVAL_SECONDS:
            print(f"{description}: {done_count}/{total}", file=sys.stderr, flush=True)
            last_report_time = time.monotonic()
