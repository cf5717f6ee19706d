"""The worker process, with tasks that need no torch."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import closing

import pytest

from tests.ui.gate import has_ended, until
from tests.worker_tasks import count, die, fail, hold_a_folder
from workbench.errors import DataError
from workbench.processes import Failure, Stopped, Worker, WorkerDied


class Unreadable:
    def __reduce__(self):
        return int, ("no number",)


@pytest.fixture
def worker():
    with closing(Worker("test")) as worker:
        yield worker


def test_one_worker_reports_returns_fails_and_goes_on(worker):
    reports = []
    process = worker.call(count, reports.append, to=3)
    assert reports == [0, 1, 2] and process != os.getpid()

    with pytest.raises(Failure, match=r"^No rows\.$") as mistake:
        worker.call(fail, print, error=DataError("No rows."))
    with pytest.raises(Failure, match=r"^Unexpected KeyError") as fault:
        worker.call(fail, print, error=KeyError("x"))
    assert not mistake.value.details and "in fail" in fault.value.details

    with pytest.raises(Failure, match="no number"):
        worker.call(count, print, to=[Unreadable(), bytes(200_000)])
    assert worker.call(count, print, to=0) == process


@pytest.mark.parametrize(("status", "message"), [(3, "exit status 3"), (-signal.SIGKILL, "memory ran out")])
def test_a_death_is_told_with_the_log(worker, status, message):
    with pytest.raises(WorkerDied, match=message) as death:
        worker.call(die, print, status=status)
    assert "Last words." in death.value.details and not worker.is_alive


def test_a_worker_is_stopped_from_another_thread(worker, tmp_path):
    with pytest.raises(Stopped):
        worker.call(hold_a_folder, lambda _: threading.Thread(target=worker.stop).start(), parent=tmp_path)


def test_a_worker_whose_parent_dies_removes_its_files_though_sigint_was_ignored(tmp_path):
    script = f"""
import signal
from tests.worker_tasks import hold_a_folder
from workbench.processes import Worker
signal.signal(signal.SIGINT, signal.SIG_IGN)
Worker("test").call(hold_a_folder, lambda process: print(process, flush=True), parent={str(tmp_path)!r})
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, "-c", script], env=environment, stdout=subprocess.PIPE) as parent:
        try:
            process = int(parent.stdout.readline())
            assert list(tmp_path.iterdir())
        finally:
            parent.kill()
    until(lambda: has_ended(process))
    assert not list(tmp_path.iterdir())
