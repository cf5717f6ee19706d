"""The child process: it reads tasks from its standard input, and writes what they report to its standard output.

A request is a pickled `(function, keywords)`. The replies are any number of `("report", value)`, then one
`("done", value)` or `("failed", Failure)`.
"""

import _thread
import contextlib
import gc
import os
import pickle
import sys
import threading
import time
from typing import IO

from workbench import processes
from workbench.ui.failures import as_failure

_CLEAN_UP_SECONDS = 5


def main() -> None:
    replies = processes.open_replies()
    threading.Thread(target=_end_with_kernel, daemon=True).start()
    with contextlib.suppress(BrokenPipeError, KeyboardInterrupt):
        while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
            _serve(sys.stdin.buffer, replies)
            _free_memory()


def _serve(requests: IO[bytes], replies: IO[bytes]) -> None:
    def reply(kind: str, value: object) -> None:
        replies.write(pickle.dumps((kind, value)))
        replies.flush()

    try:
        task, keywords = pickle.load(requests)
        reply("done", task(lambda value: reply("report", value), **keywords))
    except Exception as error:
        reply("failed", as_failure(error))


def _free_memory() -> None:
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


def _end_with_kernel() -> None:
    """When the kernel is gone, interrupt the task so that it removes its files, and leave whether it does or not."""
    processes.outlive_parent()
    _thread.interrupt_main()
    time.sleep(_CLEAN_UP_SECONDS)
    os._exit(1)


if __name__ == "__main__":
    main()
