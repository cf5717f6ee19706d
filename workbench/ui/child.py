"""The kernel's end of a child process. worker.py is the other end, and describes what passes between them."""

import contextlib
import pickle
import signal
import subprocess
import tempfile
from collections.abc import Callable
from typing import IO, Any, cast

from workbench import processes
from workbench.ui.failures import Failure


class Stopped(Exception):
    """The child was stopped on purpose."""


class Child:
    """A process that carries out one task at a time. Only `stop` may be called while another thread is in `call`."""

    def __init__(self) -> None:
        self._stopped = False
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the process
        self._process = processes.start("workbench.ui.worker", subprocess.PIPE, self._log)
        self._requests = cast(IO[bytes], self._process.stdin)
        self._replies = cast(IO[bytes], self._process.stdout)

    @property
    def alive(self) -> bool:
        return not self._stopped and self._process.poll() is None

    def call(self, task: Callable[..., Any], on_report: Callable[[Any], None], /, **keywords: Any) -> Any:
        """Run `task(report, **keywords)` in the child, and return what it returns. Raises Failure or Stopped."""
        self._send(pickle.dumps((task, keywords)))
        while True:
            kind, value = self._receive()
            if kind == "done":
                return value
            if kind == "failed":
                raise value
            on_report(value)

    def stop(self) -> None:
        """Kill the process. A request to finish would go unheard for as long as a large matrix product takes."""
        self._stopped = True
        self._process.kill()

    def close(self) -> None:
        self.stop()
        self._process.wait()
        for file in (self._requests, self._replies, self._log):
            with contextlib.suppress(OSError):
                file.close()

    def _send(self, request: bytes) -> None:
        try:
            self._requests.write(request)
            self._requests.flush()
        except OSError:
            raise self._why_it_ended() from None

    def _receive(self) -> tuple[str, Any]:
        try:
            return pickle.load(self._replies)
        except (EOFError, pickle.UnpicklingError):
            raise self._why_it_ended() from None

    def _why_it_ended(self) -> Exception:
        status = self._process.wait()
        if self._stopped:
            return Stopped()
        log = processes.end_of(self._log)
        if status < 0 and -status == signal.SIGKILL:
            return Failure(
                "The worker process was killed, most likely because memory ran out. Your notebook is unharmed. "
                "Free some memory, or use fewer or shorter calibration rows, and try again.",
                log,
            )
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return Failure(f"The worker process ended unexpectedly ({cause}). Your notebook is unharmed; try again.", log)
