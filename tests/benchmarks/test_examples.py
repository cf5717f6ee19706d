import sys

import pytest

from benchmarks import examples
from benchmarks.examples import Verdict, judge, report

START = """
from transformers import AutoModelForCausalLM
from llmcompressor import model_free_ptq, oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
model = AutoModelForCausalLM.from_pretrained("no/model")
"""
CALL = "\noneshot(model=model, recipe=recipe)"
GOOD = "recipe = QuantizationModifier(scheme='W4A16')"
ATTENTION = "{'group': {'targets': ['LlamaAttention'], 'input_activations': {'type': 'float'}}}"
IN_A_FUNCTION = """
import argparse
def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--scheme", default="W9")
    if model:
        oneshot(model, [QuantizationModifier(scheme=parser.parse_args().scheme)])
"""
CONVERTED = """
from compressed_tensors.entrypoints.convert import FP8BlockDequantizer, ModelOptNvfp4Converter
model_free_ptq("no/model", "out", "FP8_BLOCK", converter=%s)
"""


@pytest.mark.parametrize(
    ("text", "outcome", "cause"),
    [
        (GOOD + CALL, "passed", ""),
        (GOOD + "\noneshot(model, recipe, use_loss_mask=True)", "passed", "use_loss_mask"),
        (CONVERTED % "FP8BlockDequantizer.from_pretrained('no/model')", "passed", ""),
        (GOOD + CALL + "\ndef late():\n from llmcompressor.utils import absent", "import fails", "absent"),
        ("from llmcompressor.modifiers.transform import QuIPModifier", "import fails", "QuIPModifier is not available"),
        ("keys = {}\nkeys['scheme'] = 'W9'\nrecipe = QuantizationModifier(**keys)" + CALL, "recipe fails", "W9"),
        (GOOD + "\nrecipe = [recipe]\nrecipe.append(3)" + CALL, "recipe fails", "A recipe is a list"),
        (f"recipe = QuantizationModifier(config_groups={ATTENTION})" + CALL, "recipe fails", "attention itself"),
        (IN_A_FUNCTION, "recipe fails", "W9"),
        ("model_free_ptq('no/model', 'out', scheme='FP8')", "recipe fails", "calibration data"),
        (CONVERTED % "ModelOptNvfp4Converter()", "recipe fails", "ModelOptNvfp4Converter"),
        ("import absent_library\n" + GOOD + CALL, "not judged", "absent_library"),
        ("recipe = QuantizationModifier(scheme=model.scheme)" + CALL, "not judged", "from_pretrained"),
        ("def main(recipe):\n oneshot(model, recipe)", "not judged", "recipe"),
        ("import socket\nrecipe = socket.getaddrinfo('localhost', None)" + CALL, "not judged", "network"),
        (GOOD, "not judged", "no call"),
    ],
)
def test_verdicts(tmp_path, text, outcome, cause):
    (script := tmp_path / "example.py").write_text(START + text)
    verdict = judge(script)
    assert verdict.outcome == outcome and cause in verdict.cause and bool(cause) == bool(verdict.cause)


@pytest.mark.parametrize(("passed", "meets_target"), [(17, True), (16, False)])
def test_a_script_that_is_not_judged_counts_as_a_failure(capsys, passed, meets_target):
    verdicts = [Verdict("passed")] * passed + [Verdict("not judged", "Why not.")] * (20 - passed)
    assert report({f"{number}.py": verdict for number, verdict in enumerate(verdicts)}) == meets_target
    printed = capsys.readouterr().out
    assert f"{passed} of 20" in printed and "Why not." in printed


def test_templates_and_other_files_are_no_examples(tmp_path, monkeypatch, capsys):
    (tmp_path / ".templates").mkdir()
    (tmp_path / ".templates/blank.py").write_text(START)
    (tmp_path / "helper.py").write_text("import json")
    monkeypatch.setattr(sys, "argv", ["examples", str(tmp_path)])
    with pytest.raises(SystemExit):
        examples.main()
    assert "No script" in capsys.readouterr().err
