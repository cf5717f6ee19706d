"""The worker process, in which the widget runs its tasks and `device=[...]` runs every rank but the first.

The parent writes `(task, keywords)` to the worker's standard input, and the worker calls `task(report, **keywords)`.
It answers on its standard output with any number of `("report", value)`, and then with one `("done", value)` or
`("failed", Failure)`.
"""

import _thread
import gc
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any, cast

import psutil

from workbench.errors import WorkbenchError, without_secrets

Report = Callable[[Any], None]
"""What a task calls to send a value to the parent while it is still running."""

_LOG_TAIL_BYTES = 4000
_POLL_SECONDS = 0.25
_CLEAN_UP_SECONDS = 5


class Failure(WorkbenchError):
    """An error that can be pickled. `details` is a traceback or a log, when the cause is not the user's to fix."""

    def __init__(self, message: str, details: str = "") -> None:
        super().__init__(message)
        self.details = without_secrets(details)


class WorkerDied(Failure):
    """The worker ended in the middle of a task. `how` says what happened, as the rest of a sentence about it."""

    def __init__(self, status: int, log: str) -> None:
        self.was_killed = status < 0 and -status == signal.SIGKILL
        if self.was_killed:
            self.how = "was killed, most likely because memory ran out"
        elif status < 0:
            self.how = f"ended unexpectedly ({signal.strsignal(-status)})"
        else:
            self.how = f"ended unexpectedly (exit status {status})"
        super().__init__(f"The worker process {self.how}.", log)


class Stopped(Exception):
    """The worker was stopped on purpose."""


def as_failure(error: BaseException) -> Failure:
    """Return any error as a Failure. One that Workbench did not raise itself keeps its traceback."""
    if isinstance(error, Failure):
        return error
    if isinstance(error, WorkbenchError):
        return Failure(str(error))
    return Failure(f"Unexpected {type(error).__name__}: {error}", "".join(traceback.format_exception(error)))


class Worker:
    """A Python process with this one's import path, which runs one task at a time and never outlives its parent.

    `role` labels it in the system's list of processes. Only `stop` may be called while another thread waits for a task.
    """

    def __init__(self, role: str) -> None:
        self._is_stopped = False
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (It lives as long as the process.)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve; serve({os.getpid()})", role],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            # Jupyter interrupts the kernel's whole process group, and interrupting another cell must not end a run.
            start_new_session=True,
        )
        self._requests = cast(IO[bytes], self._process.stdin)
        self._replies = cast(IO[bytes], self._process.stdout)

    @property
    def is_alive(self) -> bool:
        return not self._is_stopped and self._process.poll() is None

    def call(self, task: Callable[..., Any], on_report: Report, /, **keywords: Any) -> Any:
        """Run a task and return its result. Raises Failure or Stopped."""
        self.submit(task, **keywords)
        while True:
            kind, value = self.receive()
            if kind == "done":
                return value
            on_report(value)

    def submit(self, task: Callable[..., Any], /, **keywords: Any) -> None:
        """Start a task without waiting for it."""
        with suppress(OSError):  # `receive` tells why the worker is gone.
            _write(self._requests, (task, keywords))

    def receive(self) -> tuple[str, Any]:
        """Wait for the task's next `("report", value)` or its `("done", value)`. Raises Failure or Stopped."""
        try:
            kind, value = _read(self._replies)
        except (EOFError, pickle.UnpicklingError):
            status = self._process.wait()
            raise Stopped() if self._is_stopped else WorkerDied(status, self._log_tail()) from None
        if kind == "failed":
            raise value
        return kind, value

    def exit_when_done(self) -> None:
        """Have the worker exit after the task that it has."""
        with suppress(BrokenPipeError):
            self._requests.close()

    def has_exited(self, timeout: float) -> bool:
        """Wait up to `timeout` seconds for the worker to exit, and return whether it has."""
        try:
            self._process.wait(timeout)
        except subprocess.TimeoutExpired:
            return False
        return True

    def stop(self) -> None:
        """Kill the worker. A request to finish would go unheard for as long as a large matrix product takes."""
        self._is_stopped = True
        self._process.kill()

    def close(self) -> None:
        self.stop()
        self._process.wait()
        for file in (self._requests, self._replies, self._log):
            with suppress(OSError):
                file.close()

    def _log_tail(self) -> str:
        size = self._log.seek(0, os.SEEK_END)
        self._log.seek(max(size - _LOG_TAIL_BYTES, 0))
        return self._log.read().decode(errors="replace")


def collect_garbage_seldom() -> None:
    """For a process of our own. Searching the libraries' objects for garbage would cost its start two seconds."""
    gc.set_threshold(10_000, 10, 1_000)


def serve(parent_id: int) -> None:
    """The worker's main function. It runs tasks until its standard input is closed or its parent is gone."""
    collect_garbage_seldom()
    # What libraries print goes to the log, so that it cannot land among the replies.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    # A background job inherits SIGINT as ignored, and `interrupt_main` then does nothing.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=_exit_with_parent, args=(parent_id,), daemon=True).start()
    with suppress(BrokenPipeError, KeyboardInterrupt), open(0, "rb", closefd=False) as requests:
        while requests.peek(1):
            _run_task(requests, replies)
            gc.collect()
            if torch := sys.modules.get("torch"):
                torch.cuda.empty_cache()


def _run_task(requests: IO[bytes], replies: IO[bytes]) -> None:
    def report(value: Any) -> None:
        _write(replies, ("report", value))

    try:
        task, keywords = _read(requests)
        _write(replies, ("done", task(report, **keywords)))
    except Exception as error:
        _write(replies, ("failed", as_failure(error)))


def _exit_with_parent(parent_id: int) -> None:
    """Once the parent is gone, interrupt the task so that it removes its files, and exit whether it does or not."""
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(parent_id)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_POLL_SECONDS)
    _thread.interrupt_main()
    time.sleep(_CLEAN_UP_SECONDS)
    os._exit(1)


def _write(pipe: IO[bytes], message: object) -> None:
    """The message is pickled twice, so that the reader has all of it before unpickling spends seconds on imports."""
    pipe.write(pickle.dumps(pickle.dumps(message)))
    pipe.flush()


def _read(pipe: IO[bytes]) -> Any:
    return pickle.loads(pickle.load(pipe))
