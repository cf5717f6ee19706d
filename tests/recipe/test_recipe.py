import json
import pickle

import pytest
import yaml
from compressed_tensors import quantization

import workbench as wb
from workbench.errors import RecipeError
from workbench.recipe.catalogue import MODIFIERS
from workbench.recipe.schemes import named_scheme, scheme_names
from workbench.recipe.sources import presets

TWO_STAGES = r"""
prune_stage:
  run_type: oneshot
  b_modifiers:
    SparseGPTModifier:
      mask_structure: 2:4
      targets: ['re:model.layers.\d+$']
  a_modifiers:
    ConstantPruningModifier:
quant_stage:
  quant_modifiers:
    GPTQModifier:
      actorder: null
      config_groups:
        attention:
          targets: re:.*self_attn.*
          weights: &grid {num_bits: 4, group_size: 64, observer: mse, observer_kwargs: {maxshrink: 0.3}}
        rest:
          weights: {<<: *grid, num_bits: 3}
"""
EVERY_STEP = [
    wb.REAPPruningModifier(sparsity=0.25, ignore=["model.layers.0.mlp.experts.1"]),
    wb.DepthPruningModifier(drop=[3, "model.layers.5"]),
    wb.WidthPruningModifier(sparsity=0.2, general_text=0),
    wb.SpinQuantModifier(rotations=["R2"], transform_block_size=16),
    wb.AutoRoundModifier(scheme="W4A16", iters=50, lr=1e-3),
    wb.SmoothQuantModifier(mappings=[[["re:.*q_proj", "re:.*k_proj"], "re:.*norm"]]),
    wb.LogarithmicEqualizationModifier(),
    wb.AWQModifier(duo_scaling="both"),
    wb.SparseGPTModifier(mask_structure="2:4", dampening_frac=1e-7),
    wb.WandaPruningModifier(sparsity=[0.25, 0.5]),
    wb.MagnitudePruningModifier(sparsity={"re:.*mlp": 0.5, "10": 0.1}),
    wb.ConstantPruningModifier(targets=["no", "1e3", "null"]),
    wb.QuantizationModifier(scheme={"W4A16": ["re:.*mlp"], "W8A16": "Linear"}, ignore=[]),
    wb.QuantizationModifier(kv_cache_scheme={"type": "float", "strategy": "tensor"}),
    wb.GPTQModifier(config_groups={"0": {"weights": {"strategy": "block", "block_structure": "16x16"}}}),
    wb.MagnitudePruningModifier(sparsity=0.5, update_scheduler="multi_step", scheduler_args={"steps": [[1, 0.25]]}),
    wb.LogitDistillationModifier(temperature=2, max_steps=7),
    wb.OutputDistillationModifier(targets="re:.*mlp$", start=1, end=2, time_unit="step"),
    wb.FineTuningModifier(learning_rate=1e-5, blockwise=False),
]


def test_steps_keep_their_written_order_and_lines():
    recipe = wb.Recipe.load(TWO_STAGES)
    assert [step.method for step in recipe.modifiers] == ["sparsegpt", "constant", "gptq"]
    assert [(stage.name, stage.run_type) for stage in recipe.stages] == [("prune", "oneshot"), ("quant", None)]
    assert [recipe.line_of(step) for step in range(3)] == [5, 9, 12]
    rest = recipe.modifiers[2].config_groups["rest"].weights
    assert (rest.num_bits, rest.group_size) == (3, 64)


def test_the_list_of_steps_is_complete():
    assert {type(step) for step in EVERY_STEP} == set(MODIFIERS.values())


@pytest.mark.parametrize("source", [TWO_STAGES, EVERY_STEP, EVERY_STEP[::-1], EVERY_STEP * 2, *presets()])
def test_round_trips(source):
    recipe = wb.Recipe.load(source)
    text = recipe.to_yaml()
    assert wb.Recipe.load(text) == recipe
    assert wb.Recipe.load(text).to_yaml() == text
    assert wb.Recipe.load(yaml.safe_load(text)) == recipe
    assert wb.Recipe.load(json.dumps(yaml.safe_load(text))) == recipe
    assert pickle.loads(pickle.dumps(recipe)) == recipe


def test_only_given_settings_are_written():
    text = wb.Recipe.load(wb.GPTQModifier(scheme="w4a16")).to_yaml()
    assert text == "default_stage:\n  quantization_modifiers:\n    GPTQModifier:\n      scheme: W4A16\n"


def test_python_objects_equal_yaml():
    prune = wb.SparseGPTModifier(mask_structure="2:4")
    quantize = wb.GPTQModifier(scheme="W4A16", targets="Linear", ignore=["lm_head"])
    assert prune + quantize == wb.Recipe.load([prune, quantize]) == wb.Recipe.load("sparse-2of4-w4a16")
    assert wb.Recipe.load([[prune], quantize]) == prune + quantize
    assert quantize + prune != prune + quantize


def test_compressed_tensors_objects_equal_plain_data():
    weights = quantization.QuantizationArgs(num_bits=4, strategy=quantization.QuantizationStrategy.GROUP, group_size=32)
    given = wb.GPTQModifier(config_groups={"a": quantization.QuantizationScheme(targets=["Linear"], weights=weights)})
    assert given.config_groups["a"].weights.stored() == weights
    assert wb.Recipe.load(wb.Recipe([given]).to_yaml()).modifiers == (given,)


def test_stages_and_groups_may_be_left_out():
    expected = wb.Recipe([wb.GPTQModifier(scheme="W4A16")])
    assert wb.Recipe.load("GPTQModifier: {scheme: W4A16}") == expected
    assert wb.Recipe.load("modifiers:\n- GPTQModifier:\n    scheme: W4A16") == expected


def test_adding_recipes_keeps_their_stages_apart():
    recipe = wb.Recipe.load("sparse-50") + wb.Recipe.load("w4a16")
    assert [stage.name for stage in recipe.stages] == ["default", "default_2"]
    assert wb.Recipe.load(recipe.to_yaml()) == recipe
    assert recipe.only("default_2_stage").modifiers == wb.Recipe.load("w4a16").modifiers
    with pytest.raises(RecipeError, match="Did you mean 'default_stage'"):
        recipe.only("defualt_stage")


def test_a_saved_recipe_loads_from_its_file_or_folder(tmp_path):
    recipe = wb.Recipe.load(TWO_STAGES)
    path = recipe.save(tmp_path / "new run" / "recipe.yaml")
    assert wb.Recipe.load(path) == wb.Recipe.load(str(path.parent)) == recipe


def test_every_preset_has_a_title_and_advice():
    assert list(presets())[:2] == ["w4a16", "w4a16-awq"]
    assert {"w8a16", "w8a8", "fp8", "nvfp4", "sparse-50", "sparse-2of4", "sparse-2of4-fp8"} < set(presets())
    for name, preset in presets().items():
        assert preset.title
        assert "data" in preset.advice
        assert wb.Recipe.load(name.upper().replace("-", "_")) == wb.Recipe.load(preset.text)


def test_named_schemes_are_compressed_tensors_own():
    for name in scheme_names():
        ours, theirs = named_scheme(name), quantization.preset_name_to_scheme(name, ["Linear"])
        for part in ("weights", "input_activations"):
            if (wanted := getattr(theirs, part)) is None:
                assert getattr(ours, part) is None
                continue
            calibration_only = {"observer", "observer_kwargs", "actorder"}
            stored = getattr(ours, part).stored()
            assert stored.model_dump(exclude=calibration_only) == wanted.model_dump(exclude=calibration_only), name
