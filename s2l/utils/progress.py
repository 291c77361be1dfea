"""Progress on stderr: a tqdm bar in a terminal or a notebook, and plain lines in a log."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

LOG_INTERVAL_SECONDS = 30
SLOW_SECONDS = 10.0
LINE_FORMAT = "{desc}: {n:,}/{total:,} steps, {rate_noinv_fmt}{postfix}, {remaining} left"
BAR_FORMAT = (
    "{desc}: {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}, {rate_noinv_fmt}{postfix}, {remaining} left"
)
STATUS_FORMAT = "{percentage:3.0f}%|{bar:20}| {desc}: {rate_noinv_fmt}{postfix}, {remaining} left"

_send_status: Callable[[str], None] | None = None


class _LineProgress(tqdm):
    """Prints each refresh on a new line."""

    monitor_interval = 0
    _lock = threading.RLock()  # tqdm's default is a semaphore, which a killed worker would leak

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        is_closing = msg == ""
        if is_closing or self.initial < self.n < self.total:
            print(self, file=sys.stderr, flush=True)


class _StatusProgress(_LineProgress):
    """Passes each refresh to the function of `redirect_progress`."""

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if _send_status and self.n > self.initial:
            _send_status(str(self))


def redirect_progress(send_status: Callable[[str], None]) -> None:
    """From now on, pass each line of progress to `send_status` instead of printing it."""
    global _send_status
    _send_status = send_status


def make_progress(description: str, total: int, initial: int = 0, show_bar: bool = True) -> tqdm:
    """Create a progress meter that counts steps.

    Args:
        description: the prefix of each line.
        total: the number of steps.
        initial: the number of steps already done.
        show_bar: draw a bar if stderr is a terminal or a notebook. Otherwise, print a line every
            `LOG_INTERVAL_SECONDS` and on closing.
    """
    options: dict[str, Any] = {"desc": description, "total": total, "initial": initial, "unit": " steps"}
    bar_options: dict[str, Any] = {"unit_scale": True, "mininterval": 1, "smoothing": 0.05}
    if _send_status:
        return _StatusProgress(**options, **bar_options, bar_format=STATUS_FORMAT, ascii=False, leave=False)
    is_interactive = sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel")
    if show_bar and is_interactive:
        # The text bar needs no widgets, so it also shows in Colab and in saved notebooks.
        return tqdm(**options, **bar_options, bar_format=BAR_FORMAT)
    return _LineProgress(
        **options,
        bar_format=LINE_FORMAT,
        mininterval=LOG_INTERVAL_SECONDS,
        miniters=1,
        smoothing=0,
        leave=False,
    )


@contextmanager
def report_if_slow(message: str, progress: tqdm | None = None) -> Iterator[None]:
    """Print `message` to stderr, in place of any `progress` bar, if the block outlasts `SLOW_SECONDS`."""

    def print_message() -> None:
        if progress is not None and not isinstance(progress, _LineProgress):
            progress.clear()
        print(message, file=sys.stderr, flush=True)

    if _send_status:  # a status replaces the previous one, so it needs no delay
        _send_status(message)
        yield
        return
    timer = threading.Timer(SLOW_SECONDS, print_message)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
