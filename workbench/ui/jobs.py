"""Background work. Jobs take turns in the worker process, and light requests run in threads of the kernel."""

import threading
from collections.abc import Callable
from typing import Any

from traitlets import Instance

from workbench.errors import WorkbenchError
from workbench.processes import Failure, Stopped, Worker
from workbench.ui import libraries
from workbench.ui.failures import error_status, explained
from workbench.ui.state import Observable, State, Status

_IDLE_SECONDS = 120
"""How long the worker waits for another job. Starting one takes seconds, but keeping one takes memory."""


class Job(Observable):
    """One kind of work for the worker. A subclass adds its fields and outcome as traits, and a method per button."""

    status = Instance(Status, ())
    needs_fresh_worker = False

    def __init__(self, scheduler: "Scheduler") -> None:
        super().__init__()
        self.scheduler = scheduler
        self.state = scheduler.state

    def _start(self, doing: str, work: Callable[[Worker], None], **traits: Any) -> None:
        """Set the traits, call `work` in a thread, and return at once. If it is stopped or fails, `status` says so."""
        with self.lock:
            self.scheduler.require_idle()
            self.update(**traits, status=Status("working", doing))
            self.scheduler.start(self, work)

    def _show_progress(self, doing: str) -> None:
        self.status = Status("working", doing)


class Scheduler:
    """Owns the worker of one workbench, and lends it to one job at a time."""

    def __init__(self, state: State) -> None:
        self.state = state
        self._worker: Worker | None = None
        self._failure: Failure | None = None
        self._idle_timer: threading.Timer | None = None
        self._idle = threading.Event()
        self._idle.set()
        self._is_stopping = False
        self.after_job: Callable[[], None] = lambda: None
        """It is called when a job has ended other than by Stop, and may start the next."""

    def require_idle(self) -> None:
        if self.state.job:
            raise WorkbenchError("This workbench is busy. Call `.wait()` or `.stop()` first.")

    def start(self, job: Job, work: Callable[[Worker], None]) -> None:
        """Call it with the state's lock, while no job is running."""
        if self._idle_timer:
            self._idle_timer.cancel()
        if job.needs_fresh_worker or self._worker is None or not self._worker.is_alive:
            self._close_worker()
            self._worker = Worker(__name__)
        self._failure, self._is_stopping = None, False
        self._idle.clear()
        self.state.job = job
        threading.Thread(target=self._run, args=(work, self._worker), daemon=True).start()

    def stop(self) -> None:
        with self.state.lock:
            self._is_stopping = True
            if self.state.job and self._worker:
                self._worker.stop()

    def wait(self, timeout: float | None = None) -> None:
        """Block until no job is running, and raise the failure of the last one."""
        libraries.load()
        if not self._idle.wait(timeout):
            raise TimeoutError(f"The workbench is still busy after {timeout} s.")
        if self._failure:
            raise self._failure

    def close(self) -> None:
        self.stop()
        if self.state.job:
            libraries.load()
        self._idle.wait()
        self._close_idle_worker(self._worker)

    def _run(self, work: Callable[[Worker], None], worker: Worker) -> None:
        try:
            work(worker)
        except Stopped:
            self._end_early(Status("stopped", "Stopped."))
        except Exception as error:
            self._failure = explained(error)
            self._end_early(error_status(self._failure))
        finally:
            with self.state.lock:
                self._idle_timer = threading.Timer(_IDLE_SECONDS, self._close_idle_worker, (worker,))
                self._idle_timer.daemon = True
                self._idle_timer.start()
                self.state.job = None
                try:
                    if not self._is_stopping:
                        self.after_job()
                finally:
                    if not self.state.job:
                        self._idle.set()

    def _end_early(self, status: Status) -> None:
        with self.state.lock:
            job = self.state.job
            # After an unexpected error the worker may be part-way through a task, or hold a broken GPU context.
            if status.level == "stopped" or status.details or job.needs_fresh_worker:
                self._close_worker()
            job.status = status

    def _close_idle_worker(self, worker: Worker | None) -> None:
        with self.state.lock:
            if worker is self._worker and not self.state.job:
                self._close_worker()

    def _close_worker(self) -> None:
        if self._worker:
            self._worker.close()
            self._worker = None


Publish = Callable[..., None]
"""Sets traits, given as keywords, unless a newer request has come in."""


class LatestRequest:
    """Serves requests one at a time in threads. It skips those that a newer one has overtaken."""

    def __init__(self, target: Observable) -> None:
        self._target = target
        self._latest: object = None
        self._serving = threading.Lock()
        self._settled = threading.Event()
        self._settled.set()

    def submit(self, work: Callable[[Publish], None]) -> None:
        """`work` gets a function with which to set the traits of the target."""
        with self._target.lock:
            self._latest = ticket = object()
            self._settled.clear()
        threading.Thread(target=self._serve, args=(ticket, work), daemon=True).start()

    def cancel(self) -> None:
        with self._target.lock:
            self._latest = None
            self._settled.set()

    def wait(self) -> None:
        libraries.load()
        self._settled.wait()

    def _serve(self, ticket: object, work: Callable[[Publish], None]) -> None:
        def publish(**values: Any) -> None:
            with self._target.lock:
                if ticket is self._latest:
                    self._target.update(**values)

        try:
            with self._serving:
                if ticket is self._latest:
                    work(publish)
        finally:
            with self._target.lock:
                if ticket is self._latest:
                    self._settled.set()
