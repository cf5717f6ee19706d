import pytest

import workbench as wb
from workbench.recipe.modifiers import Modifier

SAME = [
    ("SparseGPTModifier: {sparsity: 0.5, percdamp: 0.1}", "SparseGPTModifier: {sparsity: 0.5, dampening_frac: 0.1}"),
    ("SparseGPTModifier: {prunen: 2, prunem: 4}", "SparseGPTModifier: {mask_structure: '2:4'}"),
    ("SparseGPTModifier: {sparsity: 0.5, compress_layers: [a]}", "SparseGPTModifier: {sparsity: 0.5, targets: a}"),
    ("WandaPruningModifier: {sparsity: 0.5, mask_structure: unstructured}", "WandaPruningModifier: {sparsity: 0.5}"),
    ("WandaPruningModifier: {sparsity: 0.5, owl_m: null}", "WandaPruningModifier: {sparsity: 0.5}"),
    ("MagnitudePruningModifier: {leave_enabled: no, final_sparsity: 0.5}", "MagnitudePruningModifier: {sparsity: 0.5}"),
    (
        "MagnitudePruningModifier: {sparsity: 0.5, compress_layers: [a], update_frequency: 2}",
        "MagnitudePruningModifier: {sparsity: 0.5, targets: a, update: 2}",
    ),
    ("SpinQuantModifier: {ignore: [], mappings: null, rotations: r1}", "SpinQuantModifier: {rotations: [R1]}"),
    ("FineTuningModifier: {sequential_update: true}", "FineTuningModifier:"),
    ("GPTQModifier: {start: 0, end: 5}", "GPTQModifier:"),
    ("OutputDistillationModifier: {transforms: identity, projection: null}", "OutputDistillationModifier:"),
    ("FineTuningModifier: {optim: adamw_torch}", "FineTuningModifier: {optim: adamw}"),
    ("vLLMQuantizationModifier: {scheme: FP8}", "QuantizationModifier: {scheme: FP8}"),
    ("GPTQModifier: {quantize: true, sequential_targets: [Block], offload_hessians: true}", "GPTQModifier:"),
    ("GPTQModifier: {actorder: true}", "GPTQModifier: {actorder: GROUP}"),
    ("GPTQModifier: {actorder: false}", "GPTQModifier: {actorder: null}"),
    ("GPTQModifier: {observer: {weights: mse}}", "GPTQModifier: {weight_observer: mse}"),
    ("IMatrixGatherer: {ignore: [lm_head]}\nGPTQModifier:", "GPTQModifier:"),
    (
        "GPTQModifier: {quantize: {QuantizationModifier: {scheme: W4A16}}}",
        "QuantizationModifier: {scheme: W4A16}\nGPTQModifier:",
    ),
    (
        "SmoothQuantModifier: {mappings: [[[q, k], norm]]}",
        "SmoothQuantModifier: {mappings: [{smooth_layer: norm, balance_layers: [q, k]}]}",
    ),
    ("version: 1\nargs: {}\nmetadata: {by: me}\nGPTQModifier:", "GPTQModifier:"),
    ("GPTQModifier: {weight_observer: Imatrix-MSE}", "GPTQModifier: {weight_observer: imatrix_mse}"),
    ("GPTQModifier: {input_observer: memoryless}", "GPTQModifier: {input_observer: memoryless_minmax}"),
    ("SmoothQuantModifier: {algorithm: log_equalization}", "LogarithmicEqualizationModifier:"),
    (
        "GPTQModifier: {kv_cache_scheme: {observer_kwargs: {strict: true, expand: 1.0, grid: 50}}}",
        "GPTQModifier: {kv_cache_scheme: {observer_kwargs: {grid: 50}}}",
    ),
    # As llm-compressor saves them beside a checkpoint
    ("GPTQModifier: {requires_calibration_data: true, bypass_divisibility_checks: false}", "GPTQModifier:"),
    ("SmoothQuantModifier: {algorithm: smoothquant, num_calibration_steps: null}", "SmoothQuantModifier:"),
    ("LogarithmicEqualizationModifier: {algorithm: log_equalization}", "LogarithmicEqualizationModifier:"),
    ("AWQModifier: {offload_device: !!python/object/apply:torch.device [cpu]}", "AWQModifier:"),
    (
        "GPTQModifier: {actorder: !!python/object/apply:llmcompressor.sentinel.Sentinel [static, sentinel.py]}",
        "GPTQModifier: {actorder: static}",
    ),
    (
        "GPTQModifier:\n kv_cache_scheme:\n  strategy: "
        "!!python/object/apply:compressed_tensors.quantization.quant_args.QuantizationStrategy [tensor]",
        "GPTQModifier: {kv_cache_scheme: {strategy: tensor}}",
    ),
]


@pytest.mark.parametrize(("old", "new"), SAME)
def test_old_spellings_keep_their_meaning(old, new):
    assert wb.Recipe.load(old) == wb.Recipe.load(new)


def test_settings_that_change_the_result_are_kept():
    (step,) = wb.Recipe.load("SparseGPTModifier: {sparsity: 0.5, sequential_update: False, quantize: True}").modifiers
    assert (step.sequential_update, step.quantize) == (False, True)


def test_a_new_step_may_have_a_setting_whose_name_other_steps_ignore():
    class Novel(Modifier):
        group: int = 1

    assert Novel(group=4, index=0).written() == {"group": 4}


@pytest.mark.parametrize(
    ("stage", "written", "run_type"),
    [
        ("a", "run_type: train", "train"),
        ("a", "run_type: post_train", "oneshot"),
        ("train", "run_type: ONESHOT", "oneshot"),
        ("sparse_training", "", "train"),
        ("post_training", "", None),
        ("constrained", "", None),
    ],
)
def test_run_type_is_written_or_taken_from_the_stages_name(stage, written, run_type):
    recipe = wb.Recipe.load(f"{stage}_stage:\n  {written}\n  a_modifiers:\n    ConstantPruningModifier:")
    assert recipe.stages[0].run_type == run_type
    assert wb.Recipe.load(recipe.to_yaml()) == recipe
