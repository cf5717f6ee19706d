"""Tasks for test_processes.py. They are apart from it so that a worker starts without importing pytest."""

import os
import tempfile
import time


def count(report, to):
    print("What a library prints is no reply.", flush=True)
    for number in range(to):
        report(number)
    return os.getpid()


def fail(report, error):
    raise error


def die(report, status):
    print("Last words.", flush=True)
    os._exit(status) if status > 0 else os.kill(os.getpid(), -status)


def hold_a_folder(report, parent):
    with tempfile.TemporaryDirectory(dir=parent):
        report(os.getpid())
        while True:
            time.sleep(0.05)
