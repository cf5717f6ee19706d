import re

import pytest

import workbench as wb
from workbench.errors import RecipeError

GOOD = """\
my_stage:
  pruning_modifiers:
    SparseGPTModifier:
      sparsity: 0.5
      percdamp: 0.01
  quant_modifiers:
    GPTQModifier:
      ignore:
        - lm_head
        - 're:.*gate$'
      config_groups:
        group_0:
          weights:
            num_bits: 4
            strategy: channel
"""
MISTAKES = [
    # Misspelt
    ("my_stage:", "my_stgae:", 1, "Did you mean 'my_stage'"),
    ("quant_modifiers", "quant_modifier", 6, "Did you mean 'quant_modifiers'"),
    ("GPTQModifier:\n      ig", "GTPQModifier:\n      ig", 7, "Did you mean 'GPTQModifier'"),
    ("sparsity", "sparsty", 4, "Did you mean 'sparsity'"),
    ("percdamp", "percdmp", 5, "Did you mean 'percdamp'"),
    ("num_bits", "nun_bits", 14, "Did you mean 'num_bits'"),
    ("channel", "chanel", 15, "Did you mean 'channel'"),
    ("  pruning_m", "  run_type: onshot\n  pruning_m", 2, "Did you mean 'oneshot'"),
    # Mis-indented
    ("  quant_modifiers:", "quant_modifiers:", 6, "belongs directly under a '*_stage'"),
    ("  quant_modifiers:\n    GPTQ", "    quant_modifiers:\n     GPTQ", 6, "at the wrong indentation"),
    ("      percdamp", "       percdamp", 5, "Check the indentation"),
    ("      percdamp: 0.01", "    dampening_frac: 0.01", 5, "belongs under its step"),
    ("            strategy", "          strategy", 15, "but under 'weights'"),
    ("      percdamp: 0.01", "      WandaPruningModifier: {}", 5, "belong directly under a '*_modifiers'"),
    # Twice, or empty
    ("percdamp: 0.01", "sparsity: 0.6", 5, "duplicate of the key on line 4"),
    ("sparsity: 0.5", "dampening_frac: 0.5", 5, "old spelling of 'dampening_frac'"),
    ("my_stage:", "first_stage:\nmy_stage:", 1, "'first_stage' is empty"),
    ("  quant_m", "  other_modifiers:\n  quant_m", 6, "'other_modifiers' has no steps"),
    ("      sparsity: 0.5\n", "", 3, "say how much to prune"),
    # Values
    ("0.5", "1.0", 4, "must be below 1, not 1.0"),
    ("0.5", "-0.1", 4, "must be at least 0"),
    ("0.5", "50", 4, "For 50%, write 0.5"),
    ("0.5", "50%", 4, "For 50%, write 0.5"),
    ("0.5", "0,5", 4, "decimals with a point"),
    ("0.5", "2:4", 4, "goes in 'mask_structure'"),
    ("0.5", "[0.5, 2]", 4, "sparsity[1]: must be below 1"),
    ("0.01", "-1", 5, "percdamp: must be at least 0"),
    ("0.01", "yes", 5, "must be a number, not true"),
    ("percdamp: 0.01", "mask_structure: 4:2", 5, "N below M"),
    ("percdamp: 0.01", "mask_structure: 1:4", 4, "makes 25% of the weights zero"),
    ("num_bits: 4", "num_bits: 9", 14, "must be at most 8"),
    ("channel", "group", 13, "group_size"),
    ("strategy: channel", "type: float\n            symmetric: false", 13, "float grids are symmetric"),
    ("      ignore:", "      scheme: W4A61\n      ignore:", 8, "Did you mean 'W4A16'"),
    ("      ignore:", "      scheme: W4A16\n      ignore:", 8, "either 'scheme' or 'config_groups'"),
    ("re:.*gate$", "re:*gate", 10, "for any text, write '.*'"),
    ("- lm_head", "- lm_head, embed", 9, "write several patterns as a list"),
    # YAML
    ("'re:.*gate$'", r'"re:\d+"', 10, "single quotes"),
    ("'re:.*gate$'", "'re:.*gate$", 10, "never closed"),
    ("- lm_head", "- *_proj", 9, "For a wildcard"),
    ("percdamp: 0.01", "percdamp:0.01", 5, "space after the colon"),
    ("0.5", "!!python/object/apply:builtins.len [[]]", 4, "only plain values"),
    ("channel\n", "channel\n---\nb: 1", 17, "second YAML document"),
    ("  quant_m", "  // rounding\n  quant_m", 6, "Comments start with '#'"),
    # Not available
    ("SparseGPTModifier", "DistillationModifier", 3, "DistillationModifier is not available"),
    ("SparseGPTModifier", "QuIPModifier", 3, "QuIPModifier is not available"),
    ("SparseGPTModifier", "TelepathyModifier", 3, "'TelepathyModifier' is not available"),
    ("percdamp: 0.01", "sparsity_profile: owl", 5, "sparsity_profile is not available"),
    ("percdamp: 0.01", "num_calibration_steps: 8", 5, "Pass num_calibration_samples"),
    ("strategy: channel", "observer: fouroversix", 15, "fouroversix is not available"),
    ("strategy: channel", "observer_kwargs: {expand: 1.8}", 15, "expand is not available"),
]


def test_the_recipe_without_mistakes_loads():
    assert len(wb.Recipe.load(GOOD).modifiers) == 2


@pytest.mark.parametrize(("right", "wrong", "line", "message"), MISTAKES)
def test_a_mistake_is_named_with_its_line(right, wrong, line, message):
    with pytest.raises(RecipeError, match=f"^line {line}: .*{re.escape(message)}") as caught:
        wb.Recipe.load(GOOD.replace(right, wrong, 1))
    assert caught.value.line == line


def test_an_error_in_a_file_names_the_file(tmp_path):
    (tmp_path / "mine.yaml").write_text(GOOD.replace("0.5", "5"))
    with pytest.raises(RecipeError, match=r"mine\.yaml: line 4: "):
        wb.Recipe.load(tmp_path / "mine.yaml")
    with pytest.raises(RecipeError, match=r"Did you mean 'mine\.yaml'"):
        wb.Recipe.load(tmp_path / "nine.yaml")
    with pytest.raises(RecipeError, match=r"folder with no recipe\.yaml"):
        wb.Recipe.load(tmp_path)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("w4a61", "Did you mean 'w4a16'"),
        ("", "empty"),
        ("# only a comment", "empty"),
        ([], "one or more"),
        (["w4a16"], "one or more"),
        ([wb.GPTQModifier], "one or more"),
        (None, "cannot be made from a NoneType"),
    ],
)
def test_what_is_not_a_recipe(source, message):
    with pytest.raises(RecipeError, match=message):
        wb.Recipe.load(source)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: wb.GPTQModifier(schem="W4A16"), "Did you mean 'scheme'"),
        (lambda: wb.AWQModifier(percdamp=0.1), "'percdamp' is not one of its settings. It has"),
        (lambda: wb.GPTQModifier("W4A16"), "settings by name"),
        (lambda: wb.GPTQModifier(dampening_frac=float("nan")), "finite"),
        (lambda: wb.QuantizationModifier(), "nothing to quantize"),
        (lambda: wb.SmoothQuantModifier(algorithm="log_equalization"), "LogarithmicEqualizationModifier"),
        (lambda: wb.AWQModifier(smooth_layer_quantization=True), "smooth_layer_quantization is not available"),
        (lambda: wb.SparseGPTModifier(mask_structure=124), "unquoted 2:4"),
    ],
)
def test_mistakes_in_python(build, message):
    with pytest.raises(RecipeError, match=message):
        build()
