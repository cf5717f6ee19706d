"""The library's messages, as the widget words them."""

import ast
import re
from pathlib import Path

import pytest

from tests.runs import run
from tests.ui.screen import view
from workbench.ui.controls import descendants
from workbench.ui.wording import CHECKBOXES, FIELDS, for_the_widget

SOURCE = Path(__file__).parents[2] / "workbench"


@pytest.mark.parametrize(
    ("message", "reworded"),
    [
        ("Pass overwrite=True (--overwrite) to replace it.", "Tick “Overwrite” to replace it."),
        ("Use shorter rows, or pass evaluate=False.", "Use shorter rows, or untick “Measure quality”."),
        ("Send it as plain text, with chat=False.", "Send it as plain text, with “As chat messages” unticked."),
        ("It has a, b: choose one with splits=...", "It has a, b: choose one with “Split”."),
        ("For the packed form, set runtime='vllm'.", "For the packed form, set “Loaded by” to vLLM."),
        ("max_shard_size='20' has no unit.", "“Largest shard” ('20') has no unit."),
        ("Run with device='cpu'.", "Run with “Device” set to 'cpu'."),
        ("Or set runtime='vllm' or 'workbench'.", "Or set “Loaded by” to vLLM or Workbench."),
        ("Name a distill_teacher (--teacher).", "Name a “Teacher”."),
        ("Use num_calibration_samples.", "Use “Rows”."),
    ],
)
def test_a_keyword_becomes_its_control(message, reworded):
    assert for_the_widget(message) == reworded


@pytest.mark.parametrize(
    "message", ["No column 'text_column' or \"size=3\".", "Cannot write /data/max_memory/size=3.", "A larger device."]
)
def test_the_users_own_text_and_plain_words_stay(message):
    assert for_the_widget(message) == message


def test_no_message_of_the_library_is_left_with_a_keyword_that_has_a_control():
    keyword = re.compile(rf"(?<![\w(-])({'|'.join(FIELDS | CHECKBOXES)})=")
    texts = []
    for file in SOURCE.rglob("*.py"):
        tree = ast.parse(file.read_text())
        docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
        strings = (node for node in ast.walk(tree) if isinstance(node, ast.Constant) and node not in docstrings)
        texts += [node.value for node in strings if isinstance(node.value, str) and keyword.search(node.value)]
    assert len(texts) > 30
    assert not [text for text in texts if keyword.search(for_the_widget(text)) and "wb." not in text]


def test_every_label_is_that_of_a_control(new_bench, model):
    run(model, "fp8", None)
    bench = view(new_bench(model), "Fit a size", "Model and data", "Open a checkpoint", "Runs", "Answers", "Save as")
    view(bench, "Serving", "Compare", "Text and tasks", "Report")
    labels = {getattr(part, "description", None) for part in descendants(bench)}
    assert labels >= {*FIELDS.values(), *CHECKBOXES.values()}
