"""Time the widget in a real JupyterLab under headless Chromium: first paint, edits, the slider and live plots."""

import argparse
import statistics
import sys
import tempfile
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import psutil
from playwright.sync_api import Page, expect

import workbench as wb
from benchmarks import measure, synthetic
from benchmarks.cases import MODEL
from benchmarks.measure import positive
from tests.ui.lab import browser_page, jupyterlab, open_notebook, run_cell, write_notebook

_PATIENCE_MS = 3_600_000
_EDITS = 20
# Timed inside the page, from the user's event to the frame that shows its effect.
_EDIT = """scheme => new Promise(resolve => {
    const size = () => document.querySelector(".wb-plan .wb-tile b").textContent;
    const list = [...document.querySelectorAll(".wb-step select")][0], before = size(), began = performance.now();
    list.value = scheme;
    list.dispatchEvent(new Event("change", {bubbles: true}));
    const legend = () => document.querySelector(".wb-legend").textContent, was = legend();
    const look = () => requestAnimationFrame(size() !== before && legend() !== was ? done : look);
    const done = () => resolve((performance.now() - began) / 1000);
    look();
})"""
_SLIDE = """key => new Promise(resolve => {
    const size = () => document.querySelector(".wb-plan .wb-tile b").textContent, before = size();
    const map = () => document.querySelector(".wb-trial").innerHTML, was = map(), began = performance.now();
    document.querySelector(".wb-slider .noUi-handle").dispatchEvent(new KeyboardEvent("keydown", {key, bubbles: true}));
    const look = () => requestAnimationFrame(size() !== before && map() !== was ? done : look);
    const done = () => resolve((performance.now() - began) / 1000);
    look();
})"""
_NOTE_REDRAWS = """() => {
    window.redraws = [];
    const note = () => document.querySelector('[data-series="RAM"]') && redraws.push(performance.now() / 1000);
    new MutationObserver(note).observe(document.querySelector('[data-plot="memory"] svg'), {childList: true});
}"""


def paint(page: Page) -> float:
    """Return the seconds from running a new kernel's first cell until the Run button is on screen."""
    began = time.perf_counter()
    run_cell(page, 0)
    page.wait_for_function("[...document.querySelectorAll('.wb-bar button')].some(button => button.offsetHeight)")
    return time.perf_counter() - began


def edits(page: Page) -> list[float]:
    expect(page.locator(".wb-legend")).to_contain_text("gptq")
    return [page.evaluate(_EDIT, ("W8A16", "W4A16")[number % 2]) for number in range(_EDITS)]


def slides(page: Page) -> list[float]:
    run_cell(page, 0)
    for label in ("Fit a size", "Weigh the layers"):
        page.get_by_role("button", name=label, exact=True).click()
    page.wait_for_selector(".wb-trial")
    return [page.evaluate(_SLIDE, ("PageUp", "PageDown")[number // 5 % 2]) for number in range(_EDITS)]


def watched(page: Page, root: Path) -> tuple[float, float, float]:
    """Run with the plots on screen, and stop the preview that follows.

    Returns the run's seconds, the notebook's share of the cores meanwhile, and the longest wait for a redraw.
    """
    earlier = set(root.glob("workbench-runs/[0-9]*"))
    page.get_by_role("button", name="Run", exact=True).click()
    expect(page.locator(".wb-doing")).to_contain_text("Compressing")
    page.evaluate(_NOTE_REDRAWS)
    began, used = time.perf_counter(), notebook_seconds()
    # Playwright's own waiting polls the page, which would count against the run.
    while not (new := set(root.glob("workbench-runs/[0-9]*")) - earlier):
        time.sleep(0.2)
    share = (notebook_seconds() - used) / (time.perf_counter() - began) / len(psutil.Process().cpu_affinity())
    longest = max(after - before for before, after in pairwise(page.evaluate("redraws")))
    expect(page.locator(".wb-result")).to_contain_text("Time")
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_role("button", name="Run", exact=True)).to_be_enabled()
    return wb.Result(new.pop()).seconds, share, longest


def notebook_seconds() -> float:
    """Return the processor time that the browser, the server and the kernel have used. The run's own is left out."""
    seconds = 0.0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if "workbench.ui.jobs" not in process.cmdline():
                seconds += sum(process.cpu_times()[:2])
    return seconds


def unwatched(model: str, samples: int, output: Path) -> float:
    command = ["-m", "workbench", "compress", model, "-r", "w4a16", "--samples", samples, "--no-evaluate"]
    measure.run([sys.executable, *command, "-o", output, "--overwrite"], env={"TQDM_DISABLE": "1"})
    return wb.Result(output).seconds


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.notebook", description=__doc__)
    parser.add_argument("--model", default=MODEL, help="the model of the slider and of the watched run")
    parser.add_argument("--samples", type=positive, default=64)
    parser.add_argument("--repeats", type=int, default=2, help="pairs of runs, watched and not; 0 skips them")
    args = parser.parse_args()
    print(measure.machine())
    with tempfile.TemporaryDirectory() as scratch:
        root, home = Path(scratch, "notebooks"), Path(scratch, "home")
        synthetic.write("tiny", root / "deep", blocks=80)
        for number in range(3):
            write_notebook(root / f"deep-{number}.ipynb", "import workbench as wb\nwb.Workbench('deep')")
        settings = f"{args.model!r}, num_calibration_samples={args.samples}, evaluate=False"
        write_notebook(root / "run.ipynb", f"import workbench as wb\nwb.Workbench({settings})")
        little = f"{args.model!r}, num_calibration_samples=4, max_seq_length=128"
        write_notebook(root / "fit.ipynb", f"import workbench as wb\nwb.Workbench({little})")
        paints, times, slid, pairs = [], [], [], []
        notebooks = [*(f"deep-{number}.ipynb" for number in range(3)), "fit.ipynb", *["run.ipynb"] * bool(args.repeats)]
        with jupyterlab(root, home, WORKBENCH_CACHE=scratch) as address:
            for notebook in notebooks:
                with browser_page() as page:
                    page.set_default_timeout(_PATIENCE_MS)
                    open_notebook(page, f"{address(notebook)}&reset")
                    page.wait_for_timeout(5000)  # JupyterLab goes on loading after its kernel is up.
                    if notebook == "fit.ipynb":
                        slid = slides(page)
                        continue
                    if notebook != "run.ipynb":
                        paints.append(paint(page))
                        times += edits(page)
                        continue
                    run_cell(page, 0)
                    expect(page.locator(".wb-legend")).to_contain_text("gptq")
                    for _ in range(args.repeats):
                        pairs.append((unwatched(args.model, args.samples, root / "plain"), *watched(page, root)))
    rows = [
        [what, f"{statistics.median(waits):.2f} s", f"{max(waits):.2f} s", len(waits)]
        for what, waits in (("cell to first paint", paints), ("edit to plan, 80 blocks", times), ("slide", slid))
    ]
    measure.print_table(["wait", "median", "longest", "times"], rows)
    runs = [
        [f"{plain:.1f} s", f"{live:.1f} s", f"{live / plain - 1:+.1%}", f"{share:.1%}", f"{longest:.1f} s"]
        for plain, live, share, longest in pairs
    ]
    measure.print_table(["command line", "widget", "added", "notebook's share of the cores", "longest pause"], runs)


if __name__ == "__main__":
    main()
