"""Work in the child process. Starting it returns at once; a thread follows the child and writes to the state."""

import threading
from collections.abc import Callable

from workbench.errors import WorkbenchError
from workbench.ui import libraries
from workbench.ui.child import Child, Stopped
from workbench.ui.failures import Failure, as_failure
from workbench.ui.state import Activity, State, Status

_IDLE_SECONDS = 120
"""How long the child waits for more work. Starting one takes seconds, but keeping one takes memory."""


class Jobs:
    """One job at a time, for one workbench."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._child: Child | None = None
        self._idle_timer: threading.Timer | None = None
        self._idle = threading.Event()
        self._idle.set()
        self._failure: Failure | None = None

    def start(self, activity: Activity, work: Callable[[Child], None]) -> None:
        """If `work` is stopped or fails, the status of the state's activity says so."""
        with self._state.lock:
            self.require_idle()
            if self._idle_timer:
                self._idle_timer.cancel()
            # A run gets a fresh process, so that the memory plot shows its memory alone.
            if activity == "run" or self._child is None or not self._child.alive:
                self._close_child()
                self._child = Child()
            self._failure = None
            self._idle.clear()
            self._state.activity = activity
            threading.Thread(target=self._follow, args=(work, self._child), daemon=True).start()

    def stop(self) -> None:
        with self._state.lock:
            if self._state.activity and self._child:
                self._child.stop()

    def wait(self, timeout: float | None = None) -> None:
        libraries.load()
        if not self._idle.wait(timeout):
            raise TimeoutError(f"The workbench is still busy after {timeout} s.")
        if self._failure:
            raise self._failure

    def close(self) -> None:
        self.stop()
        if self._state.activity:
            libraries.load()
        self._idle.wait()
        with self._state.lock:
            self._close_child()

    def require_idle(self) -> None:
        if self._state.activity:
            raise WorkbenchError("This workbench is busy. Call `.wait()` or `.stop()` first.")

    def _follow(self, work: Callable[[Child], None], child: Child) -> None:
        state = self._state
        try:
            work(child)
        except Stopped:
            self._end_early(Status("stopped", "Stopped."))
        except Exception as error:
            self._failure = as_failure(error)
            self._end_early(Status("error", str(self._failure), self._failure.details))
        finally:
            with state.lock:
                self._idle_timer = threading.Timer(_IDLE_SECONDS, self._retire, (child,))
                self._idle_timer.daemon = True
                self._idle_timer.start()
                state.activity = None
                self._idle.set()

    def _end_early(self, status: Status) -> None:
        state = self._state
        with state.lock:
            # After a failure the child may be part-way through a task, or hold a broken GPU context.
            if status.level == "stopped" or status.details or state.activity == "run":
                self._close_child()
            if state.activity == "run":
                state.log.end("stopped" if status.level == "stopped" else "failed")
            state.update(**{f"{state.activity}_status": status})

    def _retire(self, child: Child) -> None:
        with self._state.lock:
            if child is self._child and not self._state.activity:
                self._close_child()

    def _close_child(self) -> None:
        if self._child:
            self._child.close()
            self._child = None
