"""The documented names that no signature shows: members of returned objects, labels, columns and the record's keys."""

import json
from importlib import import_module
from inspect import signature
from typing import get_args, get_type_hints

import pytest

import workbench as wb
from tests.runs import run, train
from tests.tiny import tiny_checkpoint, token_rows

EVENTS = "Progress MemorySample LayerPortrait LayerResult ResumePoint StageStart TrainingPoint Notice"
PHASES = "prepare weigh compress train save verify evaluate"
RECORD_KEYS = {
    "": "format_version source original settings versions device ranks data plan layers notices quality stages history "
    "measured_against seconds phase_seconds peak_bytes peak_device_bytes files ancestors checksum",
    "source": "name bytes recipes revision fingerprint",
    "original": "name revision",
    "settings": "keywords dataset threads",
    "versions": "workbench torch transformers compressed-tensors",
    "data": "source rows_used rows_cut rows_dropped tokens max_seq_length fingerprint held_out_source held_out_tokens",
    "plan": "output_bytes peak_bytes layers",
    "quality": "kl perplexity base_perplexity top1 tokens text",
}
STEP_EDITS = {
    "add": "kind settings",
    "remove": "index",
    "move": "index to",
    "switch": "index on",
    "set": "index settings",
    "unset": "index setting",
    "undo": "",
    "load": "source",
    "save": "path overwrite",
}
ONE_SHOT_LABELS = {
    "rtn": "w8a16",
    "gptq": "w4a16",
    "autoround": "AutoRoundModifier: {scheme: W4A16, iters: 1}",
    "sparsegpt": "sparse-2of4",
    "admm": "SparseGPTModifier: {sparsity: 0.5, effort: best}",
    "admm+joint": "{SparseGPTModifier: {sparsity: 0.5, effort: best}, GPTQModifier: {scheme: W4A16, effort: best}}",
    "wanda": "WandaPruningModifier: {sparsity: 0.5}",
    "wanda+refit": "WandaPruningModifier: {sparsity: 0.5, effort: best}",
    "magnitude": "MagnitudePruningModifier: {sparsity: 0.5}",
    "constant+rtn": "{ConstantPruningModifier: {}, QuantizationModifier: {scheme: W8A16}}",
    "smoothquant+gptq": "w8a8",
    "log-equalization": "LogarithmicEqualizationModifier: {}",
    "awq+rtn": "w4a16-awq",
    "spinquant": "SpinQuantModifier: {}",
}
TRAINING_LABELS = {
    "distill-logits": "LogitDistillationModifier",
    "distill-outputs": "OutputDistillationModifier",
    "finetune": "FineTuningModifier",
}
OLD_SPELLINGS = {
    "SparseGPTModifier: {prunen: 2, prunem: 4, percdamp: 0.1, compress_layers: [Linear]}": (
        "SparseGPTModifier: {mask_structure: '2:4', dampening_frac: 0.1, targets: [Linear]}"
    ),
    "MagnitudePruningModifier: {final_sparsity: 0.5, update_frequency: 2}": (
        "MagnitudePruningModifier: {sparsity: 0.5, update: 2}"
    ),
    "vLLMQuantizationModifier: {scheme: W4A16, observer: {weights: mse}}": (
        "QuantizationModifier: {scheme: W4A16, weight_observer: mse}"
    ),
    "SmoothQuantModifier: {algorithm: log_equalization}": "LogarithmicEqualizationModifier: {}",
    "AWQModifier: {mappings: [[[q_proj], norm]]}": (
        "AWQModifier: {mappings: [{balance_layers: [q_proj], smooth_layer: norm}]}"
    ),
}
IGNORED_SETTINGS = {
    "GPTQModifier: {scheme: W4A16, %s}": "index group disable_quantization_observer_epoch start end update "
    "sequential_targets target_ids layer_prefix offload_hessians offload_device batched_quantization "
    "requires_calibration_data",
    "MagnitudePruningModifier: {sparsity: 0.5, %s}": "leave_enabled",
    "OutputDistillationModifier: {%s}": "offload_layer_output",
    "AWQModifier: {%s}": "actorder bits num_bits symmetric group_size max_chunk_memory",
    "AutoRoundModifier: {scheme: W4A16, %s}": "enable_torch_compile device_ids disable_opt_rtn",
    "SpinQuantModifier: {%s}": "precision",
    "LogarithmicEqualizationModifier: {%s}": "smoothing_strength",
}


def missing(names, present):
    return [name for name in names.split() if name not in present]


def missing_members(names, value):
    return [name for name in names.split() if not hasattr(value, name)]


def method_of(table):
    return table.set_index("name").method["model.layers.0.mlp.up_proj"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("names") / "tiny", num_hidden_layers=1)


@pytest.fixture(scope="module")
def trained(model):
    """A run that prunes and then trains, and the events that it reported."""
    events = []
    recipe = wb.MagnitudePruningModifier(sparsity=0.5) + wb.LogitDistillationModifier()
    keywords = {"max_steps": 2, "evaluate": True, "evaluation_tokens": 48, "on_event": events.append}
    return train(model, recipe, model.with_name("trained"), **keywords), events


def test_events_and_phases(trained):
    _, events = trained
    module = import_module("workbench.engine.events")
    assert {type(event) for event in events} == {getattr(module, name) for name in EVENTS.split()}
    assert not missing(PHASES, get_args(get_type_hints(module.Progress)["phase"]))
    reported = {event.phase for event in events if isinstance(event, module.Progress)}
    assert reported == set(PHASES.split()) - {"weigh"}


@pytest.mark.parametrize("label", ONE_SHOT_LABELS)
def test_method_labels_in_a_plan(model, label):
    assert method_of(wb.plan(model, ONE_SHOT_LABELS[label], dataset=token_rows(4)).layers) == label


@pytest.mark.slow
@pytest.mark.parametrize("label", ONE_SHOT_LABELS)
def test_method_labels_in_a_result(model, label, out):
    assert method_of(run(model, ONE_SHOT_LABELS[label], out).layers) == label


@pytest.mark.parametrize("label", TRAINING_LABELS)
def test_method_labels_after_training(model, label, out):
    recipe = wb.MagnitudePruningModifier(sparsity=0.5) + getattr(wb, TRAINING_LABELS[label])()
    assert method_of(train(model, recipe, out, max_steps=1, keep_best=False).layers) == f"magnitude+{label}"


@pytest.mark.parametrize("part", RECORD_KEYS)
def test_the_records_keys(trained, part):
    record = json.loads((trained[0].folder / "workbench.json").read_text())
    assert not missing(RECORD_KEYS[part], record[part] if part else record)


def test_the_columns_of_a_plan_and_a_result(model, trained):
    result, _ = trained
    assert not missing("name block method scheme bits sparsity bytes", wb.plan(model, "fp8").layers)
    assert not missing(
        "name block method scheme bits sparsity error tokens routed_tokens dampening note", result.layers
    )
    assert not missing("name block routed_tokens", result.experts)
    assert not missing("name description kl perplexity top1 seconds", result.stages)
    assert not missing("stage step loss held_out_loss kl", result.history)


def test_the_members_of_returned_objects(model, trained):
    result, _ = trained
    assert not missing_members("data source notices is_identical", result)
    assert not missing_members("bytes", result.shards()[0])
    assert not missing_members("ok problems require", wb.verify(result.folder))
    (answers,) = wb.preview(result.folder, model, "Hello", max_new_tokens=2, device="cpu")
    assert not missing_members("prompt original compressed tokens", answers)
    assert not missing("frontier", wb.compare([result], measure=False))


@pytest.mark.slow
def test_the_members_of_a_fit(model):
    events = []
    sensitivity = wb.sensitivity(model, dataset=token_rows(4), cache=False, device="cpu", on_event=events.append)
    assert "weigh" in {getattr(event, "phase", None) for event in events}
    assert not missing_members("bytes kl recipe", sensitivity.curve("workbench").at(bits=5))
    with pytest.raises(wb.WorkbenchError) as refusal:
        wb.fit(model, size=1)
    assert refusal.value.smallest > 1


@pytest.mark.parametrize("old", OLD_SPELLINGS)
def test_an_old_spelling_still_loads(old):
    assert wb.Recipe.load(old) == wb.Recipe.load(OLD_SPELLINGS[old])


@pytest.mark.parametrize("step", IGNORED_SETTINGS)
def test_settings_without_effect_still_load(step):
    settings = ", ".join(f"{name}: 1" for name in IGNORED_SETTINGS[step].split())
    assert wb.Recipe.load(step % settings) == wb.Recipe.load(step % "")


def test_the_widgets_step_editor(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bench = wb.Workbench()
    try:
        parameters = {name: " ".join(signature(getattr(bench.steps, name)).parameters) for name in STEP_EDITS}
    finally:
        bench.close()
    assert parameters == STEP_EDITS
