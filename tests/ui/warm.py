"""Workers that are forked from a process which has imported the libraries, and so start without seconds of imports.

Each is still a process of its own, which runs the product's own program over real pipes and can be killed.
"""

import gc
import multiprocessing
import os
import subprocess
import threading
from contextlib import ExitStack
from multiprocessing import connection, forkserver
from types import SimpleNamespace
from unittest import mock

from workbench import processes

_PRELOADED = [
    *(f"workbench.api.{name}" for name in ("oneshot", "train", "preview", "fit", "compare")),
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
    "compressed_tensors",
    "numba",
    "tests.ui.gate",
]


def warm_workers():
    """A patch under which every Worker is forked."""
    return mock.patch.object(processes, "subprocess", SimpleNamespace(**vars(subprocess) | {"Popen": _Forked}))


def stop_server():
    forkserver._forkserver._stop()


class _Forked:
    """As much of `subprocess.Popen` as the widget uses."""

    def __init__(self, command, stderr, env, **_):
        with mock.patch.dict(os.environ, PYTHONPATH=env["PYTHONPATH"]):
            forkserver.set_forkserver_preload(_PRELOADED)
            forkserver.ensure_running()
        (their_input, requests), (replies, their_output) = os.pipe(), os.pipe()
        self.stdin, self.stdout = os.fdopen(requests, "wb"), os.fdopen(replies, "rb")
        self._polling = threading.Lock()
        with ExitStack() as stack:
            descriptors = (their_input, their_output, os.dup(stderr.fileno()))
            streams = [stack.enter_context(connection.Connection(descriptor)) for descriptor in descriptors]
            program = command[command.index("-c") + 1]
            self._process = multiprocessing.get_context("forkserver").Process(
                target=_run, args=(program, streams, env), daemon=True
            )
            self._process.start()

    def poll(self):
        with self._polling:
            return self._process.exitcode

    def wait(self):
        connection.wait([self._process.sentinel])
        return self.poll()

    def kill(self):
        self._process.kill()


def _run(program, streams, env):
    os.setsid()
    gc.freeze()  # Otherwise each collection copies the memory that is shared with the server.
    for number, stream in enumerate(streams):
        os.dup2(stream.fileno(), number)
    os.environ.clear()
    os.environ.update(env)
    exec(program, {})
