"""Run the Binder demo as Binder does, on one core, and measure its time and the memory of all its processes.

The browser is the visitor's, so it runs on the other cores and its memory does not count. Linux only.
"""

import argparse
import os
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks import measure
from tests.ui.lab import browser_page, jupyterlab, open_notebook, run_cell


def memory(server: psutil.Process) -> tuple[int, int]:
    """Return the total RSS and PSS of the server and its children. PSS counts shared pages once."""
    usage = []
    for process in [server, *server.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            usage.append(process.memory_full_info())
    return sum(info.rss for info in usage), sum(info.pss for info in usage)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.demo", description=__doc__)
    parser.add_argument("--python", type=Path, help="that of an environment made by Binder's steps (default: this one)")
    args = parser.parse_args()
    print(measure.machine())
    core, *others = sorted(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as scratch:
        root = shutil.copytree(measure.ROOT / "binder", Path(scratch, "binder"))
        os.sched_setaffinity(0, {core})
        with jupyterlab(root, Path(scratch, "home"), python=args.python, OMP_NUM_THREADS="1") as address:
            (server,) = psutil.Process().children()
            os.sched_setaffinity(0, others or {core})
            with browser_page() as page:
                open_notebook(page, address("demo.ipynb"))
                began, peaks = time.perf_counter(), (0, 0)
                run_cell(page, 0)
                page.get_by_role("button", name="Answers", exact=True).click()
                while not page.get_by_text("The first difference is marked").count():
                    if errors := page.locator(".wb-error, .jp-OutputArea [data-mime-type$=error]").all_inner_texts():
                        raise SystemExit("\n".join(errors))
                    peaks = tuple(map(max, peaks, memory(server)))
                    time.sleep(0.25)
                seconds = time.perf_counter() - began
                print(page.locator(".wb-run-list").inner_text(), page.locator(".wb-answers").inner_text(), sep="\n")
    row = [f"{seconds:.0f} s", *(f"{peak / 1e9:.2f} GB" for peak in peaks)]
    measure.print_table(["cell to scored answers", "peak sum of RSS", "peak sum of PSS"], [row])


if __name__ == "__main__":
    main()
