"""Holds a run in its worker before each block but the first, so that a test can look at it while it is going."""

import os
import time
from functools import partial
from pathlib import Path
from unittest import mock

import psutil

from workbench.engine.events import Progress
from workbench.ui import tasks
from workbench.ui.run_log import Recorder

PATIENCE_SECONDS = int(os.environ.get("TEST_PATIENCE_SECONDS", 300))
"""For anything to happen. Only a broken test waits this long."""

_HOLD_SECONDS = 0.3
"""Longer than the gap between a run's memory samples, so that a new one follows every hold."""


class Gate:
    """Both processes meet in `folder`. Put `task` in the place of `tasks.compress`."""

    def __init__(self, folder):
        self._folder = Path(folder)
        self._folder.mkdir(exist_ok=True)
        self.task = partial(_compress, self._folder)

    def wait_for(self, block):
        """Until the run stands before `block`. Returns the id of its process."""
        mark = self._folder / f"reached-{block}"
        until(lambda: mark.exists() and mark.read_text())
        return int(mark.read_text())

    def forget(self):
        """Before another run."""
        for mark in self._folder.iterdir():
            mark.unlink()

    def let_through(self, block="all"):
        (self._folder / f"open-{block}").touch()


def hold_runs(home, gate_folder):
    """The kernel sets the gate as it starts, so that the notebook is the one that users get."""
    (startup := home / "ipython" / "profile_default" / "startup").mkdir(parents=True)
    (startup / "gate.py").write_text(
        f"from tests.ui.gate import Gate, tasks\ntasks.compress = Gate({str(gate_folder)!r}).task\n"
    )


def until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.05)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _compress(folder, report, **keywords):
    class Holding(Recorder):
        def __call__(self, event):
            super().__call__(event)
            if isinstance(event, Progress) and event.phase == "compress" and 0 < event.done < event.total:
                (folder / f"reached-{event.done}").write_text(str(os.getpid()))
                time.sleep(_HOLD_SECONDS)
                until(lambda: any((folder / f"open-{block}").exists() for block in (event.done, "all")))

    with mock.patch.object(tasks, "Recorder", Holding):
        tasks.compress(report, **keywords)
