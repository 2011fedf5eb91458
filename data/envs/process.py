"""Child processes that leave signals to the command, and end with it together with all that they start."""

import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.reduction import ForkingPickler
from typing import Any, Literal

import psutil

CLOSE_SECONDS = 3.0
_TERMINATE_SECONDS = 1.0
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "LP_NUM_THREADS"), "1")
_START = (
    "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); import pickle, sys; "
    f"sys.path[:] = pickle.load(sys.stdin.buffer); import {__name__} as child; child.main()"
)
Group = Literal["shared", "own", "session"]


class Child:
    """Runs `target(pipe, *arguments)` in a new interpreter, which neither reruns the user's script nor heeds Ctrl-C.

    It outlives a killed command by `grace` seconds at most. In a process `group` of its own, what it starts is spared
    Ctrl-C too, and in a session of its own no terminal can suspend it.
    """

    def __init__(
        self, target: Callable[..., None], *arguments: Any, grace: float = CLOSE_SECONDS, group: Group = "own"
    ) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        with theirs:
            handle = theirs.fileno()
            # Linux shares the processor out by session, so in a new one `nice` would mean nothing.
            options: dict[str, Any] = {"pass_fds": [handle], "start_new_session": group == "session"}
            options["process_group"] = 0 if group == "own" else None
            if sys.platform == "win32":
                os.set_handle_inheritable(handle, True)
                shared = subprocess.STARTUPINFO(lpAttributeList={"handle_list": [handle]})
                options = {"startupinfo": shared, "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
            command, variables = [sys.executable, "-P", "-c", _START], _ONE_THREAD | os.environ
            self.process: Any = psutil.Popen(command, stdin=subprocess.PIPE, env=variables, **options)
        # Those that would be hard to find after a crash.
        self.descendants: set[psutil.Process] = set()
        # The key lets pipes be sent to it.
        link = type(theirs), handle, bytes(multiprocessing.current_process().authkey), grace
        with suppress(OSError):
            self.process.stdin.write(b"".join(map(ForkingPickler.dumps, (sys.path, link, (target, arguments)))))
            self.process.stdin.flush()

    def join(self, seconds: float) -> int | None:
        """The exit code, if it ends in that time."""
        with suppress(psutil.TimeoutExpired):
            return self.process.wait(max(0, seconds))

    def kill(self) -> None:
        """One that ended in good order has left nothing behind."""
        if self.join(0) != 0:
            self.descendants |= descendants(self.process)
            with suppress(psutil.Error):
                self.process.kill()
            self.process.wait()
            end(self.descendants)
        with suppress(OSError):
            self.process.stdin.close()


def main() -> None:
    leave_signals_to_parent()
    connection, handle, multiprocessing.current_process().authkey, grace = pickle.load(sys.stdin.buffer)
    target, arguments = pickle.load(sys.stdin.buffer)
    # The parent holds our input open for as long as it lives. What we start must neither read that nor hold the pipe.
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=_follow_parent, args=(lifeline, grace), daemon=True).start()
    getattr(os, "set_handle_inheritable", os.set_inheritable)(handle, False)
    pipe = connection(handle)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=pipe.close)
    # What an env prints must not mix with a command's JSON.
    os.dup2(2, 1)
    try:
        target(pipe, *arguments)
    finally:
        end(descendants(psutil.Process()))


def _follow_parent(lifeline: int, grace: float) -> None:
    os.read(lifeline, 1)
    time.sleep(grace)
    end(descendants(psutil.Process()))
    os._exit(1)


def leave_signals_to_parent() -> None:
    """The parent decides what a signal means, and then closes the pipe. Our own children get ordinary signals."""
    if sys.platform == "win32":
        return
    numbers = signal.SIGINT, signal.SIGHUP, signal.SIGTERM
    # A program inherits what is ignored or blocked, but no handler. A bare fork inherits those too.
    for number in numbers:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
    os.register_at_fork(after_in_child=lambda: [signal.signal(number, signal.SIG_DFL) for number in numbers])


def descendants(process: psutil.Process) -> set[psutil.Process]:
    """With the orphans that are left in its process group."""
    found = set()
    with suppress(psutil.Error):
        found.update(process.children(recursive=True))
    for pid in psutil.pids() if os.name == "posix" else ():
        with suppress(OSError, psutil.Error):
            if os.getpgid(pid) == process.pid != pid:
                found.add(psutil.Process(pid))
    return found


def end(processes: set[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.terminate()
    for process in psutil.wait_procs(list(processes), _TERMINATE_SECONDS)[1]:
        with suppress(psutil.Error):
            process.kill()
