"""`python -m tests.formats.killed SOURCE OLD ROOT` kills a save at each of its steps in turn, with SIGKILL.

Each attempt writes ROOT/CASE/STEP/out, which starts as a copy of OLD unless the case is "new". The last attempt of
a case is the one that ran to its end. One process forks them all, because importing torch takes longer than they do.
"""

import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

from workbench.engine.saving import repack
from workbench.storage import staging

CHANGES = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.chmod")


def save_until(step, source, output):
    steps = itertools.count()

    def count(event, arguments):
        is_change = event in CHANGES and (event != "open" or str(output.parent) in str(arguments[0]))
        if is_change and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count)
    repack(source, output, overwrite=True, max_shard_size=1000)


def main(source, old, root):
    for case in ("new", "replace", "replace-in-two-steps"):
        if case == "replace-in-two-steps":
            staging._exchange = lambda *_: False
        for step in itertools.count():
            output = root / case / f"{step:03}" / "out"
            output.parent.mkdir(parents=True)
            if case != "new":
                shutil.copytree(old, output)
            if not (child := os.fork()):
                save_until(step, source, output)
                os._exit(0)
            if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
                assert status == 0
                break


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
