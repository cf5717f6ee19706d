"""The user's imports just after `wb.Workbench()`. Each test needs a process that has not loaded the libraries yet."""

import os
import subprocess
import sys
from textwrap import dedent

from tests.ui.gate import PATIENCE_SECONDS

PRELUDE = """
import sys, time
import workbench as wb
from IPython.core.interactiveshell import InteractiveShell

MODEL, FEW = sys.argv[1], {"num_calibration_samples": 2, "max_seq_length": 16}

def cell(code):
    InteractiveShell.instance(user_ns=globals()).run_cell(code).raise_error()

def until_transformers_is_there():
    while "transformers" not in sys.modules:
        time.sleep(0.001)
"""


def run(script, model, folder):
    command = [sys.executable, "-c", PRELUDE + dedent(script), model]
    environment = os.environ | {"IPYTHONDIR": str(folder), "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, timeout=PATIENCE_SECONDS)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()


def test_the_widgets_own_cell_has_the_imports_to_itself_and_can_wait_for_the_plan(model, here):
    script = """
        cell('''
        bench = wb.Workbench(MODEL, **FEW)
        time.sleep(1)
        assert not {"torch", "plotly"} & set(sys.modules)
        from transformers import AutoModelForCausalLM
        assert bench.plan
        ''')
    """
    run(script, model, here)


def test_a_cell_that_is_run_in_the_middle_of_our_import_waits_for_it(model, here):
    script = """
        cell("bench = wb.Workbench(MODEL, **FEW)")
        until_transformers_is_there()
        cell("from transformers import AutoModelForCausalLM, AutoTokenizer")
        assert bench.plan
    """
    run(script, model, here)


def test_in_a_script_our_thread_imports_only_the_modules_of_an_architecture(model, here):
    script = """
        bench = wb.Workbench()
        loaded = set(sys.modules)
        bench.model = MODEL
        assert bench.plan
        later = {name for name in set(sys.modules) - loaded if name.startswith(("torch.", "transformers."))}
        assert later and all(name.startswith("transformers.models.") and ".auto" not in name for name in later), later
    """
    run(script, model, here)
