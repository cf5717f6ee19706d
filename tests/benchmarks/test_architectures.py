import pytest
import transformers

from benchmarks import judging, shrinking
from benchmarks.architectures import classes, try_class


@pytest.mark.parametrize(
    ("name", "outcome"),
    [
        pytest.param("OlmoHybridForCausalLM", "passed", marks=pytest.mark.slow),
        pytest.param("GitForCausalLM", "passed", marks=pytest.mark.slow),
        ("HrmTextForCausalLM", "refused"),
    ],
)
def test_outcomes(name, outcome, tmp_path):
    assert try_class(name, classes()[name], tmp_path).outcome == outcome


@pytest.mark.slow
def test_logits_that_differ_are_wrong(tmp_path, monkeypatch):
    walked = judging.blockwise_logits
    monkeypatch.setattr(judging, "blockwise_logits", lambda *args: 1.01 * walked(*args))
    assert try_class("LlamaForCausalLM", "llama", tmp_path).outcome == "wrong"


def test_a_model_that_stays_large_is_not_built(monkeypatch):
    monkeypatch.setattr(shrinking, "_LIMITS", {})
    with pytest.raises(shrinking.Unshrinkable, match="still has"):
        shrinking.small_model("llama", transformers.LlamaForCausalLM)
