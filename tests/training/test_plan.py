"""Recipes of several stages: their order, their plan, their refusals, and resuming them."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.modules.module import register_module_forward_pre_hook, register_module_module_registration_hook

import workbench as wb
from tests.runs import has_pattern, in_block, stock_kl, stock_weights, train, weights_of
from tests.tiny import tiny_checkpoint, token_rows
from workbench.engine.events import Progress, ResumePoint, StageStart, TrainingPoint

LOGITS, PRUNE, ROUND = (
    wb.LogitDistillationModifier(),
    wb.SparseGPTModifier(sparsity=0.5),
    wb.QuantizationModifier(scheme="W4A16"),
)
ALTERNATING = """
half_stage:
  run_type: oneshot
  a_modifiers: {SparseGPTModifier: {sparsity: 0.25}}
mend_stage:
  run_type: train
  a_modifiers: {ConstantPruningModifier: {targets: __ALL__, start: 0}, LogitDistillationModifier: {}}
pattern_stage:
  run_type: oneshot
  a_modifiers: {SparseGPTModifier: {mask_structure: '2:4'}}
mend_again_stage:
  run_type: train
  a_modifiers: {LogitDistillationModifier: {}}
pack_stage:
  a_modifiers: {GPTQModifier: {scheme: W4A16}}
"""


@pytest.mark.parametrize(
    ("recipe", "wanted"),
    [
        (PRUNE + LOGITS + wb.GPTQModifier(scheme="W4A16"), [(False, 0), (True, 1), (False, 2)]),
        (PRUNE + LOGITS + ROUND, [(False, 0, 2), (True, 1)]),
        (LOGITS + ROUND + wb.GPTQModifier(), [(True, 0), (False, 1, 2)]),
        (ROUND + wb.ConstantPruningModifier(), [(False, 0, 1), (True, 1)]),
        (LOGITS + wb.MagnitudePruningModifier(sparsity=0.5, end=1), [(True, 0, 1)]),
        (LOGITS + wb.MagnitudePruningModifier(sparsity=0.5), [(True, 0), (False, 1)]),
        (wb.Recipe([PRUNE]), [(False, 0), (True,)]),
    ],
)
def test_steps_run_as_written_but_plain_rounding_is_trained_through(pruned, recipe, wanted):
    stages = wb.plan(pruned, recipe, max_steps=1, read_data=False).stages
    assert [(stage.trains, *stage.steps) for stage in stages] == wanted


@pytest.mark.slow
def test_stages_alternate_and_each_is_measured(dense, tmp_path, out):
    events = []
    result = train(dense, ALTERNATING, out, evaluate=True, on_event=events.append, max_shard_size="100kB")
    names = ["half", "mend", "pattern", "mend_again", "pack"]
    assert list(result.stages.name) == names == [event.name for event in events if isinstance(event, StageStart)]
    kl = result.stages.kl
    assert kl[0] < kl[2] > kl[3] < kl[4] == result.quality.kl
    assert all(has_pattern(weight, 2, 4) for name, weight in stock_weights(out).items() if "proj" in name)
    assert result.layers.method[1] == "sparsegpt+distill-logits+sparsegpt+distill-logits+gptq"
    assert len(result.history) == 22 == sum(isinstance(event, TrainingPoint) for event in events)
    times = [event.seconds for event in events if isinstance(event, Progress)]
    assert times == sorted(times) and result.recipe == wb.Recipe.load(ALTERNATING)
    assert list(tmp_path.iterdir()) == [out]
    assert json.loads((out / "workbench.json").read_text())["source"]["recipes"] == []
    plan = wb.plan(dense, ALTERNATING, dataset=token_rows(44, 24), max_steps=10, max_shard_size="100kB")
    assert plan.output_bytes == result.output_bytes and "distill-logits, 10 steps of 1 row" in repr(plan)


def test_a_recipe_that_only_compresses_is_then_fine_tuned(dense, out):
    result = train(dense, "sparse-50", out)
    assert list(result.stages.name) == ["pruning", "training"] and "fine-tunes on the text" in repr(result)


def test_splits_name_the_rows_of_each_purpose(dense):
    data = {"a": token_rows(12, 10), "b": token_rows(5, 20, seed=1), "c": token_rows(3, 30, seed=2)}
    from datasets import Dataset, DatasetDict

    dataset = DatasetDict({name: Dataset.from_list(rows) for name, rows in data.items()})
    splits = {"train": "a", "calibration": "b", "validation": "c"}
    plan = wb.plan(dense, PRUNE + LOGITS, dataset=dataset, splits=splits, num_train_epochs=1.5)
    assert (plan.data.tokens, plan.calibration.report.tokens, plan.data.held_out_tokens) == (120, 100, 90)
    assert "distill-logits, 18 steps" in repr(plan)


def test_rows_that_are_held_out_are_never_trained_on(pruned):
    rows = wb.plan(pruned, LOGITS, dataset=token_rows(15, 10) * 2).samples
    assert rows.held_out and not any(x.content == y.content for x in rows.held_out for y in rows.calibration)


def test_a_schedule_that_outlasts_the_training_is_squeezed_with_a_warning(dense, out):
    result = train(dense, wb.MagnitudePruningModifier(init_sparsity=0, final_sparsity=0.6, end=5), out)
    assert any("squeezed" in text for text in result.warnings)
    assert list(result.layers.query("block == 0").sparsity) == pytest.approx([0.6] * 7, abs=1e-3)


@pytest.mark.parametrize(
    ("recipe", "keywords", "message"),
    [
        (LOGITS, {}, "its own teacher.*distill_teacher"),
        (PRUNE + LOGITS, {"distill_teacher": "disable"}, "needs a teacher"),
        (PRUNE + LOGITS, {"distill_teacher": "./nowhere"}, "distill_teacher: There is no folder"),
        (PRUNE + LOGITS, {"learning_rate": -1}, "learning_rate: must be at least 0"),
        (PRUNE + LOGITS, {"max_step": 5}, "Did you mean 'max_steps'"),
        (PRUNE + LOGITS, {"mixed_precision": "fp16"}, "needs a GPU"),
        (PRUNE + LOGITS, {"save_steps": 0}, "whole number"),
        (PRUNE + LOGITS, {"resume_from_checkpoint": "old"}, "finds its own"),
        (PRUNE + LOGITS, {"splits": {"train": "train", "test": "x"}}, "has the key 'test'"),
        (PRUNE + LOGITS + wb.GPTQModifier(scheme="W4A16", targets="nothing"), {}, "match no layer"),
        (PRUNE + wb.OutputDistillationModifier(targets="re:.*mlps$"), {}, "matches no module.*mlp"),
        (PRUNE + wb.LogitDistillationModifier(start=50), {}, "none of the 10 steps"),
        (PRUNE + wb.LogitDistillationModifier(ignore="re:.*"), {}, "no weights to train"),
        (wb.SpinQuantModifier() + wb.OutputDistillationModifier(), {}, "R1 turns the hidden states"),
        (wb.FineTuningModifier(), {"blockwise": True}, "cannot be fine-tuned by itself"),
        (wb.FineTuningModifier(), {"max_memory": "521MB"}, "over max_memory"),
        (wb.FineTuningModifier(weight_decay=1) + wb.OutputDistillationModifier(weight_decay=2), {}, "Set it once"),
        ("a_stage: {run_type: oneshot, a_modifiers: {FineTuningModifier: {}}}", {}, "has run_type: oneshot"),
        ("a_stage: {run_type: oneshot, a_modifiers: {ConstantPruningModifier: {}}}", {}, "nothing would be trained"),
        ("MagnitudePruningModifier: {init_sparsity: 0.6, final_sparsity: 0.5}", {}, "never come back"),
    ],
)
def test_mistakes_are_refused_before_any_work(dense, tmp_path, out, recipe, keywords, message):
    events = []
    with pytest.raises(wb.WorkbenchError, match=message):
        train(dense, recipe, out, on_event=events.append, **keywords)
    assert not list(tmp_path.iterdir()) and not any(isinstance(event, StageStart) for event in events)


def test_a_teacher_must_fit_and_be_there(tmp_path, dense, out):
    for sizes, step, message in (
        ({"vocab_size": 300}, LOGITS, "vocab_size of 300"),
        ({"hidden_size": 96}, wb.OutputDistillationModifier(), "hidden_size of 96"),
        ({"num_hidden_layers": 1}, wb.OutputDistillationModifier(), "has no model.layers.1"),
    ):
        with pytest.raises(wb.WorkbenchError, match=message):
            train(dense, step, out, distill_teacher=tiny_checkpoint(tmp_path / "teacher", **sizes))
    student = wb.oneshot(tmp_path / "teacher", "w8a16", output_dir=tmp_path / "student", evaluate=False).folder
    with pytest.raises(wb.WorkbenchError, match="holds the source model"):
        train(student, LOGITS, tmp_path / "teacher", overwrite=True)
    shutil.rmtree(tmp_path / "teacher")
    with pytest.raises(wb.WorkbenchError, match=r"compressed from .*teacher.*distill_teacher"):
        train(student, LOGITS, out)


def test_oneshot_points_to_train(dense, out):
    with pytest.raises(wb.WorkbenchError, match=r"wb\.train"):
        wb.oneshot(dense, PRUNE + LOGITS, output_dir=out)
    with pytest.raises(wb.WorkbenchError, match="max_steps is a keyword for training"):
        wb.oneshot(dense, PRUNE, output_dir=out, max_steps=3)


def stopping_at(stage, step):
    def listen(event):
        if isinstance(event, TrainingPoint) and (event.stage, event.step) == (stage, step):
            raise KeyboardInterrupt

    return listen


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keywords", "resumed"),
    [
        ({"save_steps": 3}, "6 of 14 steps"),
        ({"blockwise": True, "max_steps": 5}, "1 of 2 blocks"),
        ({}, "1 of 3 stages"),
    ],
)
def test_a_stopped_training_resumes_to_the_same_bytes(tmp_path, out, keywords, resumed):
    """With dropout, a tied table, a moving mask, rounding, and more than one epoch."""
    source, step = tiny_checkpoint(tmp_path / "source", attention_dropout=0.2), 8
    gradual = wb.MagnitudePruningModifier(sparsity=0.5, end=4, time_unit="step")
    recipe = wb.QuantizationModifier(scheme="W4A16", targets="re:.*mlp.*") + gradual + wb.OutputDistillationModifier()
    recipe += wb.GPTQModifier(scheme="W8A16", targets="re:.*self_attn.*")
    keywords = {"max_steps": 14, "eval_steps": 2, "dataset": token_rows(22, 24), **keywords}
    whole = train(source, recipe, tmp_path / "whole", **keywords)
    with pytest.raises(KeyboardInterrupt) as stopped:
        train(source, recipe, out, on_event=stopping_at("training", step), **keywords)
    assert resumed in stopped.value.__notes__[0] and not out.exists()
    again = train(source, recipe, out, **keywords)
    assert "Resumed after" in repr(again) and ("stages" in resumed or f"Resumed after {resumed}" in repr(again))
    assert weights_of(out) == weights_of(whole.folder)
    assert again.history.equals(whole.history) and again.layers.equals(whole.layers)
    assert {path.name for path in tmp_path.iterdir()} == {"source", "whole", "out"}


def test_an_attempt_that_fails_before_any_work_keeps_what_earlier_ones_finished(pruned, out, monkeypatch):
    with pytest.raises(KeyboardInterrupt):
        train(pruned, LOGITS, out, on_event=stopping_at("default", 5), save_steps=2)
    full = shutil.disk_usage(pruned)._replace(free=-1 << 40)
    with monkeypatch.context() as patch, pytest.raises(wb.WorkbenchError, match="Free some space"):
        patch.setattr(shutil, "disk_usage", lambda _: full)
        train(pruned, LOGITS, out)
    assert "Resumed after 4 of 10 steps" in repr(train(pruned, LOGITS, out))


def test_a_one_shot_stage_resumes_from_its_last_block_with_one_note(dense, tmp_path, out):
    recipe, events = wb.MagnitudePruningModifier(sparsity=0.3) + LOGITS + PRUNE, []

    def stop_in_the_last_block(event):
        events.append(event)
        if in_block(1)(event) and event.method.startswith("sparsegpt"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as stopped:
        train(dense, recipe, out, on_event=stop_in_the_last_block, max_steps=2)
    (note,), (kept,) = stopped.value.__notes__, tmp_path.iterdir()
    assert note.startswith("1 of 2 blocks are finished") and note.endswith(f"{kept}.")
    assert {event.folder for event in events if isinstance(event, ResumePoint)} == {str(kept)}
    again = train(dense, recipe, out, max_steps=2)
    whole = train(dense, recipe, tmp_path / "whole", max_steps=2)
    assert "Resumed after 1 of 2 blocks" in repr(again) and weights_of(out) == weights_of(whole.folder)
    assert again.layers.equals(whole.layers) and again.history.equals(whole.history)


@pytest.mark.slow
@pytest.mark.parametrize("measured_at_first", [True, False])
def test_a_resumed_run_measures_the_stages_whose_weights_it_still_has(dense, out, measured_at_first):
    recipe = wb.MagnitudePruningModifier(sparsity=0.3) + LOGITS + PRUNE

    def stop_at_the_last_stage(event):
        if isinstance(event, StageStart) and event.number == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(dense, recipe, out, max_steps=2, evaluate=measured_at_first, on_event=stop_at_the_last_stage)
    result = train(dense, recipe, out, max_steps=2, evaluate=True)
    assert "Resumed after training" in repr(result)
    assert list(result.stages.kl.notna()) == [measured_at_first, True, True]


@pytest.mark.slow
@pytest.mark.parametrize("change", [{"learning_rate": 2e-3}, {"resume": False}, {"seed": 1}])
def test_other_settings_start_over(pruned, tmp_path, out, change):
    with pytest.raises(KeyboardInterrupt):
        train(pruned, LOGITS, out, on_event=stopping_at("default", 5), save_steps=2)
    assert "Resumed" not in repr(train(pruned, LOGITS, out, **change))
    assert list(tmp_path.iterdir()) == [out]


def test_block_by_block_wins_quality_back_with_one_block_loaded(dense, pruned, out):
    stacks, loaded = [], set()

    def collect(_, name, module):
        if name == "layers":
            stacks.append(module)

    def watch(module, _):
        for blocks in stacks:
            if torch.is_grad_enabled() and module in blocks:
                loaded.add(tuple(not block.mlp.up_proj.weight.is_meta for block in blocks))

    with register_module_module_registration_hook(collect), register_module_forward_pre_hook(watch):
        result = train(pruned, LOGITS, out, blockwise=True, max_steps=30)
    assert loaded == {(True, False), (False, True)} and set(result.layers.method) == {"distill-blocks"}
    assert stock_kl(out, dense) < 0.85 * stock_kl(pruned, dense)
    before, after = (load_file(folder / "model.safetensors") for folder in (pruned, out))
    assert all((after[name] == 0).equal(before[name] == 0) for name in before)


@pytest.mark.slow
def test_a_block_that_training_harms_stays_as_it_was(pruned, out):
    result = train(pruned, LOGITS, out, blockwise=True, learning_rate=0.5)
    assert "error of model.layers.0 worse" in repr(result)
    assert weights_of(out)["model.safetensors"] == weights_of(pruned)["model.safetensors"]


def test_a_model_that_does_not_fit_whole_is_planned_block_by_block(tmp_path):
    source = tiny_checkpoint(tmp_path / "source", num_hidden_layers=24)
    keywords = {"dataset": token_rows(20), "evaluate": False}
    recipe = wb.MagnitudePruningModifier(sparsity=0.5) + LOGITS
    whole = wb.plan(source, recipe, **keywords)
    tight = wb.plan(source, recipe, max_memory=whole.peak_bytes - 1, **keywords)
    assert tight.peak_bytes < whole.peak_bytes and any("block by block" in text for text in tight.warnings)
    with pytest.raises(wb.WorkbenchError, match="over max_memory"):
        wb.plan(source, recipe, max_memory=whole.peak_bytes - 1, blockwise=False, **keywords)
