"""When to stop: after so many steps, so many minutes, or Ctrl-C."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_stop = threading.Event()
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


def stop_requested() -> bool:
    return _stop.is_set()


def _request_stop(*_: object) -> None:
    if _stop.is_set():
        raise KeyboardInterrupt
    _stop.set()


@contextmanager
def stop_gently() -> Iterator[None]:
    """Let the first Ctrl-C end every budget, so that work so far is saved. A second one interrupts at once."""
    nested = signal.getsignal(signal.SIGINT) is _request_stop
    if nested or threading.current_thread() is not threading.main_thread():
        yield
        return
    # A hang-up that is being ignored, as under nohup, must stay ignored.
    caught = [number for number in _SIGNALS if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, _request_stop) for number in caught}
    try:
        yield
    finally:
        _stop.clear()
        for number, handler in previous.items():
            signal.signal(number, handler)


class Budget:
    """A limit in steps, in seconds from now, or whichever of the two comes first."""

    def __init__(self, steps: int | None = None, seconds: float | None = None) -> None:
        self.steps = math.inf if steps is None else steps
        self.seconds = math.inf if seconds is None else seconds
        self._start = time.monotonic()

    @classmethod
    def of(cls, steps: int | None, minutes: float | None) -> "Budget":
        return cls(steps, None if minutes is None else 60 * minutes)

    def spend(self, seconds: float) -> None:
        """Count time that was used before, by a run that this one resumes."""
        self._start -= seconds

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    @property
    def seconds_left(self) -> float:
        return self.seconds - self.elapsed

    @property
    def most_steps(self) -> float:
        """What memory and disk must be ready for. No env is faster through a pool than 2,000 steps a second."""
        return min(self.steps, 2000 * self.seconds)

    def used(self, steps: int = 0) -> float:
        """The share that is spent, from 0 to 1. With no time limit, it does not depend on the clock."""
        if self.steps <= 0 or self.seconds <= 0:
            return 1.0
        return min(1.0, max(steps / self.steps, self.elapsed / self.seconds))

    def over(self, steps: int = 0) -> bool:
        return self.used(steps) >= 1 or stop_requested()


class Interval:
    """Says when a checkpoint is due. Write it in a `with` block: slow writes space the next ones out."""

    _MOST_SHARE = 0.1

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._next = time.monotonic() + seconds

    def due(self) -> bool:
        return time.monotonic() >= self._next

    def __enter__(self) -> None:
        self._begun = time.monotonic()

    def __exit__(self, *_: object) -> None:
        now = time.monotonic()
        self._next = now + max(self._seconds, (now - self._begun) / self._MOST_SHARE)
