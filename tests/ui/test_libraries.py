"""The user's imports just after `wb.Workbench()`, each time in a process that has not loaded the libraries yet."""

import os
import subprocess
import sys
from textwrap import dedent

import pytest

from tests.ui.gate import PATIENCE_SECONDS

PRELUDE = """
import sys, threading, time
import workbench as wb
from IPython.core.interactiveshell import InteractiveShell

MODEL, FEW = sys.argv[1], {"num_calibration_samples": 2, "max_seq_length": 16}
by_our_threads = []

class Witness:
    def find_spec(self, name, *_):
        if threading.current_thread() is not threading.main_thread() and name.startswith(("torch", "transformers")):
            by_our_threads.append(name)

sys.meta_path.insert(0, Witness())

def cell(code):
    InteractiveShell.instance(user_ns=globals()).run_cell(code).raise_error()
"""


def run(script, model, folder):
    command = [sys.executable, "-c", PRELUDE + dedent(script), model]
    environment = os.environ | {"IPYTHONDIR": str(folder), "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, timeout=PATIENCE_SECONDS)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()


@pytest.mark.slow
def test_while_the_widgets_own_cell_runs_our_threads_import_only_the_modules_of_an_architecture(model, here):
    script = """
        cell('''
        bench = wb.Workbench(MODEL, **FEW)
        time.sleep(1)
        assert not {"torch", "plotly"} & set(sys.modules)
        assert bench.plan
        ''')
        assert "transformers.models.llama" in by_our_threads
        shared = [name for name in by_our_threads if not name.startswith("transformers.models.") or ".auto" in name]
        assert not shared, shared
    """
    run(script, model, here)


@pytest.mark.slow
def test_a_cell_that_is_run_in_the_middle_of_our_import_waits_for_it(model, here):
    script = """
        cell("bench = wb.Workbench(MODEL, **FEW)")
        while "transformers" not in sys.modules:
            time.sleep(0.001)
        cell("from transformers import AutoModelForCausalLM, AutoTokenizer")
        assert bench.plan
    """
    run(script, model, here)


@pytest.mark.slow
def test_a_script_loads_the_libraries_before_it_goes_on(model, here):
    """A module of the standard library stands in for them, which saves their seconds."""
    script = """
        from workbench.ui import libraries
        libraries._SHARED_MODULES = ("tabnanny",)
        assert "tabnanny" not in sys.modules
        wb.Workbench()
        assert "tabnanny" in sys.modules
    """
    run(script, model, here)
