"""Knowing what a model is: whether its files hold plain weights, and which folder a loaded one came from."""

import shutil

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import workbench as wb
from tests.models.tiers import slow_except
from tests.runs import run, stock, train
from tests.tiny import tiny_checkpoint, token_rows

LAYER = "model.layers.0.mlp.up_proj"
LOADERS = [
    pytest.param(AutoModelForCausalLM.from_pretrained, id="transformers", marks=pytest.mark.slow),
    pytest.param(wb.load, id="wb.load"),
]
DISTILLING = wb.LogitDistillationModifier()


@pytest.fixture
def source(tmp_path):
    return tiny_checkpoint(tmp_path / "source", dtype=torch.bfloat16)


def fine_tuned(model):
    for name, weight in model.named_parameters():
        weight.data += 0.02 * torch.randn_like(weight) * name.endswith("v_proj.weight")
    return model


def assert_has_no_original(folder, tmp_path):
    with pytest.raises(wb.WorkbenchError, match="Name the original with distill_teacher"):
        train(folder, DISTILLING, tmp_path / "taught")
    with pytest.raises(wb.WorkbenchError, match="Name the original with base="):
        wb.compare([folder], dataset=token_rows())


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [
        (torch.float8_e4m3fn, "weight_scale_inv"),
        (torch.bfloat16, "weight_scale_inv"),
        (torch.float8_e4m3fn, "scale"),
        (torch.float8_e4m3fn, "weight_scale"),
        (torch.int8, "SCB"),
        (torch.int8, None),
    ],
)
def test_codes_without_a_quantization_config_are_refused(source, tmp_path, dtype, scale):
    tensors = load_file(file := source / "model.safetensors")
    tensors[f"{LAYER}.weight"] = (100 * tensors[f"{LAYER}.weight"]).to(dtype)
    save_file(tensors | ({f"{LAYER}.{scale}": torch.full((1, 1), 0.01)} if scale else {}), file, {"format": "pt"})
    with pytest.raises(wb.WorkbenchError, match="no quantization_config"):
        run(source, "w8a16", tmp_path / "out")
    if scale:
        with pytest.raises(wb.WorkbenchError, match="no quantization_config"):
            wb.load(source)


@pytest.mark.parametrize("load", LOADERS)
def test_a_model_that_was_only_loaded_is_its_folder_in_any_dtype(source, tmp_path, load):
    folder = run(load(source, dtype=torch.float32), "w8a16", tmp_path / "out").folder
    assert wb.plan(folder, DISTILLING, read_data=False).teacher.name == str(source)


@pytest.mark.parametrize("change", slow_except(["fine-tuned", "one weight", "resized"], "one weight"))
def test_a_model_that_was_changed_after_loading_is_not(source, tmp_path, change):
    model = AutoModelForCausalLM.from_pretrained(source)
    if change == "resized":
        model.resize_token_embeddings(280, mean_resizing=False)
    elif change == "one weight":
        model.model.layers[1].mlp.down_proj.weight.data[-1, -1] += 1
    else:
        fine_tuned(model)
    result = run(model, "w8a16", tmp_path / "out")
    assert_has_no_original(result.folder, tmp_path)
    with pytest.raises(wb.WorkbenchError, match="changed after it was loaded"):
        wb.rerun(result.folder, dataset=token_rows(16), output_dir=tmp_path / "again")


@pytest.mark.parametrize("load", LOADERS)
def test_a_run_that_is_fine_tuned_loses_its_original(source, tmp_path, load):
    pruned = run(source, wb.MagnitudePruningModifier(sparsity=0.5), tmp_path / "pruned").folder
    assert wb.plan(load(pruned), DISTILLING, read_data=False).teacher.name == str(source)
    model = load(pruned)
    for weight in model.parameters():
        weight.data *= 1.1
    assert_has_no_original(wb.save(model, tmp_path / "saved"), tmp_path)
    assert_has_no_original(run(model, "w8a16", tmp_path / "out").folder, tmp_path)


def test_a_model_that_is_compressed_in_place_twice_keeps_its_original(source, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(source)
    run(model, wb.MagnitudePruningModifier(sparsity=0.5), tmp_path / "pruned")
    folder = run(model, "w8a16", tmp_path / "out").folder
    assert wb.plan(folder, DISTILLING, read_data=False).teacher.name == str(source)


def test_a_cache_with_several_revisions_is_not_guessed_at_in_silence(tmp_path, monkeypatch):
    repo, main, other = tmp_path / "cache/models--me--tiny", "a" * 40, "b" * 40
    shutil.copytree(tiny_checkpoint(repo / "snapshots" / other), repo / "snapshots" / main)
    (repo / "snapshots" / other / "LICENSE").write_text("Another.")
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(main)
    assert wb.load("me/tiny", cache_dir=repo.parent, local_files_only=True).config.model_type == "llama"

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repo.parent))
    model = AutoModelForCausalLM.from_pretrained(repo / "snapshots" / other, dtype=torch.float32)
    model.name_or_path = "me/tiny"
    with pytest.warns(wb.WorkbenchWarning, match="Several revisions"):
        wb.save(model, tmp_path / "doubtful")
    shutil.rmtree(repo / "snapshots" / main)
    assert (wb.save(model, tmp_path / "certain") / "LICENSE").read_text() == "Another."


@pytest.mark.parametrize("is_tuned", [False, True])
def test_the_side_files_are_those_of_the_cached_revision_that_has_the_models_weights(tmp_path, monkeypatch, is_tuned):
    repo, main, other = tmp_path / "cache/models--me--tiny", "a" * 40, "b" * 40
    later = stock(tiny_checkpoint(repo / "snapshots" / other))
    for parameter in later.parameters():
        parameter.data += 0.01
    later.save_pretrained(repo / "snapshots" / main)
    (repo / "snapshots" / other / "LICENSE").write_text("Another.")
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(main)

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repo.parent))
    model = AutoModelForCausalLM.from_pretrained(repo / "snapshots" / other, dtype=torch.bfloat16)
    model.name_or_path = "me/tiny"
    model.model.layers[0].self_attn.q_proj.weight.data += is_tuned
    assert (wb.save(model, tmp_path / "out") / "LICENSE").read_text() == "Another."
