"""Background work of which only the newest request counts."""

import threading
from collections.abc import Callable
from typing import Any

from workbench.ui import libraries
from workbench.ui.state import State

Publish = Callable[..., None]


class Latest:
    """Runs one request at a time, skips those that a newer one has overtaken, and drops what they still publish."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._wanted: object = None
        self._working = threading.Lock()
        self._settled = threading.Event()
        self._settled.set()

    def request(self, work: Callable[[Publish], None]) -> None:
        """`work` gets a function that sets traits of the state."""
        with self._state.lock:
            self._wanted = ticket = object()
            self._settled.clear()
        threading.Thread(target=self._serve, args=(ticket, work), daemon=True).start()

    def cancel(self) -> None:
        with self._state.lock:
            self._wanted = None
            self._settled.set()

    def wait(self) -> None:
        libraries.load()
        self._settled.wait()

    def _serve(self, ticket: object, work: Callable[[Publish], None]) -> None:
        def publish(**values: Any) -> None:
            with self._state.lock:
                if ticket is self._wanted:
                    self._state.update(**values)

        try:
            with self._working:
                if ticket is self._wanted:
                    work(publish)
        finally:
            with self._state.lock:
                if ticket is self._wanted:
                    self._settled.set()
