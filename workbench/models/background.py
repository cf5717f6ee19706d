"""Reading and writing while the caller computes."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

_WAITING = 2
"""More jobs would only hold more memory."""


class Background:
    """Does its jobs in order, on one thread. All are done when it is left, and their errors come out in the caller."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(1)
        self._jobs: deque[Future[Any]] = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            self._wait(_WAITING if kind else 0)
        finally:
            self._pool.shutdown(cancel_futures=True)

    def do(self, job: Callable[..., Any], *arguments: Any) -> None:
        self._wait(_WAITING - 1)
        self._jobs.append(self._pool.submit(job, *arguments))

    def _wait(self, until_left: int) -> None:
        while len(self._jobs) > until_left:
            self._jobs.popleft().result()
