"""Both ends of a Python process that answers its parent in pickles: the widget's child, and the ranks of a run."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from typing import IO

import psutil

_LOG_TAIL_BYTES, _POLL_SECONDS = 4000, 0.25


def start(module: str, requests: IO[bytes] | int, log: IO[bytes]) -> "subprocess.Popen[bytes]":
    """With this process's import path. Its replies come on `stdout`."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, str(os.getpid())],
        stdin=requests,
        stdout=subprocess.PIPE,
        stderr=log,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        # Jupyter interrupts the kernel's whole process group, and interrupting another cell must not end a run.
        start_new_session=True,
    )


def end_of(log: IO[bytes]) -> str:
    log.seek(max(log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES, 0))
    return log.read().decode(errors="replace")


def open_replies() -> IO[bytes]:
    """In the child. What libraries print goes to the log from now on, and so cannot land among the replies."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    return replies


def outlive_parent() -> None:
    """In the child. Returns once the process that started it is gone."""
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(int(sys.argv[1]))
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_POLL_SECONDS)
