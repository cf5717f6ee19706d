"""Training a whole model, judged from the saved files by stock transformers."""

import os

import pytest
import torch
from accelerate.state import PartialState
from safetensors.torch import load_file
from torch.nn.modules.module import register_module_forward_pre_hook
from transformers import LlamaForCausalLM

import workbench as wb
from tests.runs import distance, group, has_pattern, logits, run, stock, stock_kl, stock_weights, train, weights_of
from tests.tiny import tiny_checkpoint, tiny_model, token_rows

LOGITS = wb.LogitDistillationModifier()
ATTENTION_ONLY = r"""
any_stage:
  masks_modifiers:
    ConstantPruningModifier: {targets: ['re:.*self_attn.[qkvo]_proj'], start: 0}
  teacher_modifiers:
    OutputDistillationModifier: {targets: ['re:model.layers.\d+$'], comparison: square_head, start: 0, orig_scale: 1.0}
"""


def tensors(folder):
    return load_file(folder / "model.safetensors")


def assert_same_zeros(after, before):
    assert after.keys() == before.keys()
    for name in (name for name in before if "proj" in name):
        assert (after[name] == 0).equal(before[name] == 0) and not after[name].equal(before[name]), name


@pytest.mark.parametrize(
    "step",
    [
        LOGITS,
        pytest.param(wb.LogitDistillationModifier(temperature=2, optim="adafactor"), marks=pytest.mark.slow),
        pytest.param(wb.OutputDistillationModifier(orig_scale=0), marks=pytest.mark.slow),
        pytest.param(
            wb.OutputDistillationModifier(orig_scale=0, comparison="l1_distance", targets="re:.*(mlp|self_attn)$"),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_distillation_brings_a_pruned_model_nearer_to_its_source(dense, pruned, out, step):
    result = train(pruned, step, out, max_steps=30)
    assert stock_kl(out, dense) < 0.85 * stock_kl(pruned, dense)
    assert_same_zeros(tensors(out), tensors(pruned))
    assert f"The teacher is {dense}" in repr(result) and not result.warnings


@pytest.mark.slow
@pytest.mark.parametrize("optim", ["adamw", "sgd", "adafactor"])
def test_every_zero_outlasts_momentum_and_weight_decay(pruned, out, optim):
    result = train(pruned, ATTENTION_ONLY, out, optim=optim, weight_decay=0.5, keep_best=False)
    assert_same_zeros(tensors(out), tensors(pruned))
    assert "does not name keep their zeros too" in repr(result)
    assert set(result.layers.query("block == 0").sparsity) == {0.5}


def test_a_tied_table_is_trained_and_stored_once(pruned, out):
    train(pruned, LOGITS, out)
    model = stock(out)
    assert model.lm_head.weight is model.model.embed_tokens.weight and "lm_head.weight" not in tensors(out)
    assert not model.lm_head.weight.equal(stock(pruned).lm_head.weight)


def test_ignored_modules_stay_as_they_were(pruned, out):
    train(pruned, wb.LogitDistillationModifier(ignore=["lm_head", "model.layers.0"]), out)
    before, after = tensors(pruned), tensors(out)
    changed = {name for name in before if not before[name].equal(after[name])}
    assert changed == {name for name in before if "layers.1." in name or name == "model.norm.weight"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "step", [wb.FineTuningModifier(), wb.ConstantPruningModifier(), wb.OutputDistillationModifier()]
)
def test_a_dense_model_learns_its_text(dense, out, step):
    counting = [{"input_ids": list(range(start, start + 24))} for start in range(6, 50)]
    train(dense, step, out, dataset=counting, learning_rate=3e-3, max_steps=20)
    ids = torch.arange(20, 44)[None]
    assert stock(out)(ids, labels=ids).loss < 0.75 * stock(dense)(ids, labels=ids).loss


def test_the_first_loss_is_that_of_llm_compressors_formula(dense, pruned, out):
    ids = torch.tensor([token_rows(1, 24)[0]["input_ids"]])
    outputs, models = [], [stock(pruned), stock(dense)]
    for block in (block for model in models for block in model.model.layers):
        block.register_forward_hook(lambda _, __, output: outputs.append(output[:, :-1]))
    text, _ = (model(ids, labels=ids).loss for model in models)
    heads = [
        (output - target).square().sum() / target.square().sum()
        for output, target in zip(outputs[:2], outputs[2:], strict=True)
    ]
    for scale, wanted in ((1, sum(heads)), (3, 3 * sum(heads) / 2)):
        step = wb.OutputDistillationModifier(orig_scale=0.5, distill_scale=scale)
        result = train(pruned, step, out, dataset=token_rows(1, 24), max_steps=1, overwrite=True, evaluation_tokens=64)
        assert result.history.loss[1] == pytest.approx((0.5 * text + wanted).item(), rel=1e-4)


def test_distillation_acts_only_from_start_to_end(pruned, out):
    step = wb.LogitDistillationModifier(start=2, end=4, time_unit="step")
    losses = train(pruned, step, out, max_steps=6).history.loss[1:]
    assert [loss < 1 for loss in losses] == [False, False, True, True, False, False]


@pytest.mark.slow
def test_batching_and_checkpointing_do_not_change_the_result(pruned, tmp_path):
    uneven = [{"input_ids": row["input_ids"][: 8 + number % 17]} for number, row in enumerate(token_rows(44, 24))]
    recipe, shared = LOGITS + wb.OutputDistillationModifier(), {"dataset": uneven, "optim": "sgd", "keep_best": False}
    together = train(pruned, recipe, tmp_path / "a", learning_rate=0.1, **shared)
    apart = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "gradient_checkpointing": True}
    one_by_one = train(pruned, recipe, tmp_path / "b", learning_rate=0.1, **shared, **apart)
    first, second, start = (logits(stock(x)) for x in (together.folder, one_by_one.folder, pruned))
    assert distance(first, second) < 1e-3 * distance(first, start)


@pytest.mark.slow
def test_mixed_precision_trains_a_bf16_model_and_saves_it_so(tmp_path, out):
    source = tiny_checkpoint(tmp_path / "source", dtype=torch.bfloat16)
    recipe = wb.MagnitudePruningModifier(sparsity=0.5) + LOGITS
    history = train(source, recipe, out, mixed_precision=None, bf16=True).history.dropna(subset="kl")
    assert history.kl.iloc[-1] < history.kl.iloc[0]
    assert {tensor.dtype for tensor in tensors(out).values()} == {torch.bfloat16}


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(
            {"config_groups": group(weights={"num_bits": 3, "strategy": "group", "group_size": 32})},
            marks=pytest.mark.slow,
        ),
        pytest.param(
            {"config_groups": group(weights={"num_bits": 3, "strategy": "tensor", "symmetric": False})},
            marks=pytest.mark.slow,
        ),
        {"scheme": "W4A16_ASYM"},
        pytest.param({"scheme": "NVFP4A16"}, marks=pytest.mark.slow),
        pytest.param({"scheme": "MXFP4A16"}, marks=pytest.mark.slow),
        pytest.param({"scheme": "W8A8"}, marks=pytest.mark.slow),
        pytest.param({"scheme": "FP8"}, marks=pytest.mark.slow),
    ],
    ids=["3 bits", "one scale", "asymmetric", "nvfp4", "mxfp4", "dynamic inputs", "static inputs"],
)
def test_quantized_layers_train_through_their_rounding(dense, tmp_path, out, settings):
    rounded = run(dense, wb.QuantizationModifier(**settings, ignore=["lm_head"]), tmp_path / "rounded").folder
    watched = {"evaluate": True, "evaluation_tokens": 96, "keep_best": False}
    result = train(rounded, LOGITS, out, learning_rate=3e-4, **watched)
    before, after = tensors(rounded), tensors(out)
    assert {k: (v.shape, v.dtype) for k, v in after.items()} == {k: (v.shape, v.dtype) for k, v in before.items()}
    assert (out / "config.json").read_text() == (rounded / "config.json").read_text()
    codes = next(name for name in after if name.endswith(("up_proj.weight_packed", "up_proj.weight")))
    assert not after[codes].view(torch.uint8).equal(before[codes].view(torch.uint8))
    # What was trained is what was saved.
    assert result.history.kl.iloc[-1] == pytest.approx(result.quality.kl, rel=0.03)
    assert distance(logits(stock(out, torch.bfloat16)), logits(result.model)) < 0.15


@pytest.mark.slow
def test_a_pruned_and_quantized_model_gains_and_keeps_its_pattern(dense, tmp_path, out):
    both = run(dense, "sparse-2of4-w4a16", tmp_path / "both").folder
    train(both, LOGITS, out, max_steps=30)
    assert stock_kl(out, dense) < 0.95 * stock_kl(both, dense)
    assert all(has_pattern(weight, 2, 4) for name, weight in stock_weights(out).items() if "proj" in name)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "gpt2", "opt"])
@pytest.mark.parametrize("blockwise", [False, True])
def test_other_families_are_pruned_quantized_and_distilled(tmp_path, out, family, blockwise):
    source = tiny_checkpoint(tmp_path / "source", family)
    recipe = wb.MagnitudePruningModifier(sparsity=0.5) + wb.QuantizationModifier(scheme="W4A16") + LOGITS
    result = train(source, recipe, out, blockwise=blockwise, evaluate=True, evaluation_tokens=96, learning_rate=3e-4)
    assert result.stages.kl[1] < result.stages.kl[0]
    assert result.history.kl.iloc[-1] == pytest.approx(result.quality.kl, rel=0.01)
    assert result.layers.dropna(subset="scheme").sparsity.min() >= 0.5


@pytest.mark.parametrize("pattern", ["0:0", "2:4"])
def test_magnitude_pruning_follows_its_schedule(dense, out, pattern):
    seen = []

    def watch(module, _):
        if isinstance(module, LlamaForCausalLM) and torch.is_grad_enabled():
            seen.append(float((module.model.layers[0].mlp.up_proj.weight == 0).float().mean()))

    timing = {"start": 0.2, "end": 0.8, "update": 0.2, "update_scheduler": "linear", "mask_structure": pattern}
    with register_module_forward_pre_hook(watch):
        train(dense, wb.MagnitudePruningModifier(init_sparsity=0.2, final_sparsity=0.5, **timing) + LOGITS, out)
    assert seen == pytest.approx([0, 0, 0.2, 0.2, 0.3, 0.3, 0.4, 0.4, 0.5, 0.5], abs=1e-3)
    for weight in (weight for name, weight in tensors(out).items() if "proj" in name):
        assert (weight == 0).float().mean() == 0.5 and (pattern == "0:0" or has_pattern(weight, 2, 4))


def test_a_training_that_harms_keeps_the_start_and_says_so(pruned, out):
    result = train(pruned, LOGITS, out, learning_rate=0.3)
    assert any("KL ended worse" in text and "before training" in text for text in result.warnings)
    assert weights_of(out)["model.safetensors"] == weights_of(pruned)["model.safetensors"]


@pytest.mark.slow
def test_kl_that_was_lost_to_the_text_is_blamed_on_it(pruned, out):
    few_words = [{"input_ids": [token % 8 for token in row["input_ids"]]} for row in token_rows(40)]
    result = train(pruned, wb.LogitDistillationModifier(orig_scale=50), out, dataset=few_words, max_steps=30)
    assert any("KL ended worse" in text and "orig_scale: 0" in text for text in result.warnings)


@pytest.mark.slow
def test_the_best_state_is_kept_when_it_is_not_the_first(pruned, out):
    late_harm = wb.LogitDistillationModifier(end=10, time_unit="step")  # Then it learns random text.
    keywords = {"lr_scheduler_type": "constant", "eval_steps": 5, "evaluate": True, "evaluation_tokens": 96}
    result = train(pruned, late_harm, out, max_steps=60, **keywords)
    best = result.history.step[result.history.kl.idxmin()]
    assert best > 0 and f"the state after step {best}" in result.warnings[0]
    assert result.quality.kl == pytest.approx(result.history.kl.min(), rel=1e-3)


@pytest.mark.parametrize("blockwise", [False, True])
def test_a_loss_that_is_not_finite_stops_with_the_last_good_state(pruned, tmp_path, out, blockwise):
    with pytest.raises(wb.WorkbenchError, match=r"finite at step \d.*out-last-good.*learning_rate") as raised:
        train(pruned, LOGITS, out, learning_rate=1e30, optim="sgd", max_grad_norm=0, blockwise=blockwise)
    assert list(tmp_path.iterdir()) == [raised.value.folder]
    assert logits(stock(raised.value.folder)).equal(logits(stock(pruned)))


def test_a_loaded_model_is_trained_in_place_and_its_teacher_from_the_same_file_is_not(dense, out):
    files, student, teacher = weights_of(dense), stock(dense), stock(dense)
    run(student, "sparse-50", None)
    result = train(student, LOGITS, out, distill_teacher=teacher)
    assert result.model is student and distance(logits(student), logits(stock(out))) < 1e-6
    assert logits(teacher).equal(logits(stock(dense))) and weights_of(dense) == files
    assert tensors(out).keys() == tensors(dense).keys()


def test_a_model_compressed_in_place_remembers_its_teacher(dense, out):
    run(model := stock(dense), "sparse-50", None)
    assert f"The teacher is {dense}" in repr(train(model, LOGITS, out))


def test_a_model_that_is_its_own_teacher_is_not_changed(out):
    before = logits(model := tiny_model())
    result = train(model, wb.MagnitudePruningModifier(sparsity=0.5) + LOGITS, out, distill_teacher=model)
    assert logits(model).equal(before) and result.model is not model
    assert any("share their weights" in text for text in result.warnings)


@pytest.mark.slow
def test_a_larger_teacher_can_teach_its_logits(tmp_path, dense, out):
    teacher = tiny_checkpoint(tmp_path / "teacher", hidden_size=96, num_hidden_layers=3, seed=1)
    train(dense, wb.ConstantPruningModifier(), out, distill_teacher=teacher, max_steps=30)
    assert stock_kl(out, teacher) < 0.9 * stock_kl(dense, teacher)


def test_the_process_is_left_as_it_was(pruned, out):
    before = torch.get_rng_state(), dict(os.environ), dict(PartialState._shared_state)
    with torch.inference_mode():
        train(pruned, LOGITS, out)
    assert torch.get_rng_state().equal(before[0]) and (dict(os.environ), PartialState._shared_state) == before[1:]
