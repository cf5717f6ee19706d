"""Reading and writing while the caller computes."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self


class Background:
    """Does its jobs in order, on one thread. All are done when it is left, and their errors come out in the caller."""

    def __init__(self, most_waiting: int = 2) -> None:
        """More waiting jobs would hold more memory."""
        self._most_waiting = most_waiting
        self._pool = ThreadPoolExecutor(1)
        self._jobs: deque[Future[Any]] = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            self.wait(self._most_waiting if kind else 0)
        finally:
            self._pool.shutdown(cancel_futures=True)

    def do(self, job: Callable[..., Any], *arguments: Any) -> None:
        self.wait(self._most_waiting - 1)
        self._jobs.append(self._pool.submit(job, *arguments))

    def wait(self, until_left: int = 0) -> None:
        while len(self._jobs) > until_left:
            self._jobs.popleft().result()
