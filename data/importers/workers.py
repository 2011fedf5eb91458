"""Processes that each decode a run of image files into a shard of its own, so that no pixel crosses a pipe."""

import os
import pickle
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import IO, cast

from ..errors import LatentpilotError
from . import filling
from .filling import Filled
from .recording import Pictures
from .uniform import Uniform


class Workers:
    """Plain child processes: they rerun no script or notebook, use no shared memory, and never see Ctrl-C."""

    def __init__(self, count: int) -> None:
        command = [sys.executable, "-P", "-W", "ignore", "-c", f"from {filling.__name__} import serve; serve()"]
        env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
        self._processes = [
            subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=env,
                process_group=0 if os.name == "posix" else None,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
            for _ in range(count)
        ]
        self._idle: SimpleQueue[subprocess.Popen[bytes]] = SimpleQueue()
        for process in self._processes:
            self._idle.put(process)
        self._threads = ThreadPoolExecutor(count)

    def fill(self, path: Path, uniform: Uniform, moments: list[Pictures]) -> Future[Filled]:
        return self._threads.submit(self._ask, pickle.dumps((path, uniform, moments)))

    def _ask(self, job: bytes) -> Filled:
        process = self._idle.get()
        try:
            jobs, replies = cast(IO[bytes], process.stdin), cast(IO[bytes], process.stdout)
            jobs.write(job)
            jobs.flush()
            reply = pickle.load(replies)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            process.kill()
            raise LatentpilotError(
                f"a decoding process ended with code {process.wait()}. Check that there is free memory, and try again."
            ) from error
        finally:
            self._idle.put(process)
        if isinstance(reply, Exception):
            raise reply
        return reply

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.kill()
        self._threads.shutdown(cancel_futures=True)
        for process in self._processes:
            with suppress(OSError):
                process.__exit__(None, None, None)
            process.wait()
