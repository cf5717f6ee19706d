from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.ui.browser import in_kernel, new_widget
from tests.ui.gate import Gate, hold_runs
from tests.ui.lab import browser_page, jupyterlab, open_notebook, write_notebook

REPOSITORY = Path(__file__).parents[3]


@pytest.fixture(scope="package")
def lab(model, tmp_path_factory):
    root, home, gate = (tmp_path_factory.mktemp(name) for name in ("notebook", "home", "gate"))
    write_notebook(
        root / "tests.ipynb",
        f"made.append(bench := wb.Workbench({model!r}, **small_data))\nbench",
        "print('The answer is', 6 * 7)",
        f"%%compress {model}\nmy_stage:\n  my_modifiers:\n    GPTQModifier:\n      sheme: W4A16",
        f"%%compress {model} --samples 4 --seq-len 64 --evaluation-tokens 128 -o magic --overwrite --as small\nw4a16",
        f"%%compress {model} --dataset endless --samples 100000000 -o never\nw4a16",
        f"display(small.recipe, wb.plan({model!r}, 'fp8'), small)",
        "bench",
    )
    hold_runs(home, gate)
    (home / "ipython/profile_default/startup/data.py").write_text(
        "import shutil, time, workbench as wb\nget_ipython().run_line_magic('load_ext', 'workbench')\n"
        "made, small_data = [], dict(num_calibration_samples=4, max_seq_length=64, evaluation_tokens=128)\n"
        "endless = (time.sleep(0.05) or 'Some text.' for _ in iter(int, 1))\n"
        "from tests.ui.warm import warm_workers\nwarm_workers().start()\n"
    )
    with jupyterlab(root, home, PYTHONPATH=str(REPOSITORY)) as address, browser_page() as page:
        requested = []
        page.on("request", lambda request: requested.append(request.url))
        open_notebook(page, address("tests.ipynb"))
        parts = {"root": root, "home": home, "model": model, "address": address, "requested": requested}
        yield SimpleNamespace(page=page, gate=Gate(gate), **parts)


@pytest.fixture
def lab_bench(lab):
    """A new widget, in a folder without runs."""
    in_kernel(lab, "while made: made.pop().close()\nshutil.rmtree('workbench-runs', ignore_errors=True)")
    lab.page.evaluate("jupyterapp.commands.execute('notebook:clear-all-cell-outputs')")
    lab.gate.forget()
    return new_widget(lab)
