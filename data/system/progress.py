"""Progress on standard error: a bar on a terminal, plain lines anywhere else."""

import sys
import time

from rich import progress
from rich.console import Console

_LINE_SECONDS = 10.0


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def figure(value: float) -> str:
    """A return or an error that can be read at any scale: one decimal from 10 on, and three digits below."""
    return f"{value:.1f}" if 10 <= abs(value) < 1e6 else f"{value + 0.0:.3g}"


class Progress:
    """Shows how far a stage has come, the time left and a status such as the current score."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._shown = time.monotonic()
        self._first: tuple[float, float] | None = None
        self._bar: progress.Progress | None = None
        self._line = ""

    def __enter__(self) -> "Progress":
        console = Console(stderr=True)
        if console.is_terminal:
            columns = progress.BarColumn(20), progress.TextColumn("{task.description}", markup=False)
            self._bar = progress.Progress(f"{self._title:<11}", *columns, console=console, auto_refresh=False)
            self._task = self._bar.add_task("", total=1.0)
            self._bar.start()
        return self

    def update(self, done: float, status: str) -> None:
        """`done` runs from 0 to 1. Cheap enough to call at every step."""
        now = time.monotonic()
        # The pace counts from the first report, as resumed work starts with a share already done.
        start, before = self._first = self._first or (now, done)
        left = round((now - start) * (1 - done) / (done - before)) if done > before else 0
        self._line = f"{done:4.0%}  {left // 60}:{left % 60:02} left  {status}"
        if self._bar is not None:
            if done >= 1 or now - self._shown > 0.25:
                self._bar.update(self._task, completed=done, description=self._line, refresh=True)
                self._shown = now
        elif now - self._shown > _LINE_SECONDS:
            self._print()
            self._shown = now

    def _print(self) -> None:
        if self._line:
            say(f"{self._title}: {self._line}")
        self._line = ""

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if self._bar is not None:
            self._bar.stop()
        elif error is None:
            self._print()
