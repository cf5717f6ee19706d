"""A few checks on SmolLM2, whose outliers and tied table no random model has."""

import pytest
import torch
from huggingface_hub import snapshot_download

import workbench as wb
from benchmarks.phases import bytes_written
from tests.runs import has_pattern, stock
from workbench.engine.resume import SaveSchedule

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
pytestmark = pytest.mark.hub


def compress(recipe, folder, rows=8):
    sizes = {"num_calibration_samples": rows, "max_seq_length": 256, "evaluation_tokens": 512}
    return wb.oneshot(MODEL, recipe, output_dir=folder, device="cpu", on_event=[].append, **sizes)


def test_the_default_recipe_keeps_the_model_and_beats_rounding(tmp_path, monkeypatch):
    snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    monkeypatch.setattr(SaveSchedule, "MIN_INTERVAL_SECONDS", 1e9)  # However slow the machine is.
    before = bytes_written()
    solved = compress("w4a16", tmp_path / "gptq")
    assert bytes_written() - before <= 1.3 * solved.output_bytes
    rounded = compress(wb.QuantizationModifier(scheme="W4A16"), tmp_path / "rtn")
    assert solved.quality.kl < 0.6 * rounded.quality.kl
    assert solved.output_bytes < 0.43 * solved.source_bytes
    model, prompt = stock(solved.folder, torch.bfloat16), "The capital of France is"
    ids = solved.tokenizer(prompt, return_tensors="pt").input_ids
    answer = solved.tokenizer.decode(model.generate(ids, max_new_tokens=4, do_sample=False)[0, ids.shape[1] :])
    assert "Paris" in answer and solved.generate(prompt, 4) == answer


def test_smoothing_alone_costs_only_the_rounding_to_bf16(tmp_path):
    assert compress(wb.SmoothQuantModifier(smoothing_strength=0.8), tmp_path / "out", rows=2).quality.kl < 0.005


def test_the_pruned_model_is_distilled_with_its_table_tied_and_every_zero_in_place(tmp_path):
    recipe = wb.MagnitudePruningModifier(mask_structure="2:4") + wb.ConstantPruningModifier(targets="re:.*self_attn.*")
    sizes = {"max_steps": 4, "max_seq_length": 64, "evaluation_tokens": 64, "evaluate": False}
    result = wb.train(MODEL, recipe + wb.OutputDistillationModifier(), output_dir=tmp_path, on_event=[].append, **sizes)
    assert result.history.kl.iloc[-1] < 0.95 * result.history.kl[0]
    model = stock(result.folder, torch.bfloat16)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert all(has_pattern(weight, 2, 4) for name, weight in model.named_parameters() if "proj" in name)
