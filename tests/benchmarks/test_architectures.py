import pytest
import transformers

from benchmarks import judging, masking, shrinking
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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("BambaForCausalLM", "[depth, width]"),
        ("Gemma4ForCausalLM", "[width, reap] DepthPruningModifier"),
        ("ZayaForCausalLM", "pass more than hidden states"),
    ],
)
def test_a_class_is_cut_rightly_or_refused_in_the_plan(name, words, tmp_path):
    verdict = try_class(name, classes()[name], tmp_path, cuts=True)
    assert verdict.outcome in ("passed", "partial") and words in verdict.detail


def test_a_cut_that_is_not_the_masked_source_is_wrong(tmp_path, monkeypatch):
    monkeypatch.setitem(masking.MASKS, "depth", lambda source, *_: judging.logits(source))
    assert try_class("LlamaForCausalLM", "llama", tmp_path, cuts=True).outcome == "wrong"


def test_a_model_that_stays_large_is_not_built(monkeypatch):
    monkeypatch.setattr(shrinking, "_LIMITS", {})
    with pytest.raises(shrinking.Unshrinkable, match="still has"):
        shrinking.small_model("llama", transformers.LlamaForCausalLM)
