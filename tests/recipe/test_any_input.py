"""Valid recipes load with their values. Any other input gives a recipe that loads back equal, or a WorkbenchError."""

import json
from collections import Counter

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import workbench as wb
from workbench.recipe.catalogue import MODIFIERS
from workbench.recipe.schemes import ConfigGroup, QuantizationArgs
from workbench.recipe.sources import presets

EXAMPLES = settings(
    max_examples=200, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)

WORDS = [
    "W4A16",
    "2:4",
    "Linear",
    "re:(",
    "re:.*",
    "group",
    "float",
    "mse",
    "local",
    "4x4",
    "1e-2",
    "weights",
    "<<",
    "",
]
SYMBOLS = [*"\t\n :-,[]{}&*!|>'\"#%?\\\0\x85\u2028\ud800", "!!", "&a ", "*a", "<<: ", "---\n", "1e999", ": "]
scalars = st.sampled_from([None, True, False, 0, 4, -1, 0.5, *WORDS]) | st.integers() | st.floats()
keys = st.sampled_from([*WORDS, "smooth_layer", "balance_layers", "input", "GPTQModifier", 1, None])
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=2), max_leaves=4
)


def some_of(names):
    return st.dictionaries(st.sampled_from(sorted(names)), values, max_size=2)


def steps_of(name):
    old = ["observer", "percdamp", "prunen", "owl_m", "quantize"]
    return some_of([*MODIFIERS[name].model_fields, *old]).map(lambda body: {name: body})


groups = some_of(ConfigGroup.model_fields) | some_of(QuantizationArgs.model_fields).map(lambda args: {"weights": args})
steps = st.sampled_from(list(MODIFIERS)).flatmap(steps_of)


@st.composite
def layouts(draw):
    step, value = draw(steps), draw(values)
    return [step, {"a_stage": {"run_type": value, "a_modifiers": step}}, {"a_stage": {"a_modifiers": value}}]


@st.composite
def edited_presets(draw):
    text = wb.Recipe.load(draw(st.sampled_from(list(presets())))).to_yaml()
    for _ in range(draw(st.integers(1, 4))):
        place = draw(st.integers(0, len(text)))
        text = text[:place] + draw(st.sampled_from(SYMBOLS + WORDS)) + text[place + draw(st.integers(0, 9)) :]
    return [text]


INPUTS = {
    "settings": layouts(),
    "config groups": groups.map(lambda group: [{"GPTQModifier": {"config_groups": {"a": group}}}]),
    "edits of a preset": edited_presets(),
}


@pytest.mark.parametrize("kind", INPUTS)
def test_any_input_loads_back_equal_or_is_refused(kind):
    outcomes = Counter()

    @EXAMPLES
    @given(INPUTS[kind])
    def load(sources):
        for source in sources:
            try:
                recipe = wb.Recipe.load(source)
            except wb.WorkbenchError as error:
                assert str(error)
                outcomes["refused"] += 1
            else:
                assert wb.Recipe.load(recipe.to_yaml()) == recipe
                outcomes["loaded"] += 1

    load()
    assert outcomes["loaded"] and outcomes["refused"]


# Among these are names that a YAML reader would take for something else if they were not quoted.
patterns = st.sampled_from(["lm_head", r"re:.*\.\d+$", "re:(?!a)[b-d]{1,2}", "no", "None", "010", "1e3", "2:4", "*a"])
valid_settings = st.fixed_dictionaries(
    {"sparsity": st.floats(0, 1, exclude_max=True)},
    optional={
        "targets": st.lists(patterns, max_size=3),
        "dampening_frac": st.floats(0, 1e12),
        "block_size": st.integers(1, 10**17),
        "preserve_sparsity_mask": st.booleans(),
        "sequential_update": st.none() | st.booleans(),
    },
)


@settings(EXAMPLES, max_examples=50)
@given(valid_settings)
def test_any_valid_recipe_loads_with_its_values(given_settings):
    data = {"a_stage": {"a_modifiers": {"SparseGPTModifier": given_settings}}}
    for source in (data, json.dumps(data), wb.Recipe.load(data).to_yaml()):
        (step,) = wb.Recipe.load(source).modifiers
        assert step.written() == given_settings
    (written,) = yaml.safe_load(wb.Recipe.load(data).to_yaml())["a_stage"].values()
    assert written == {"SparseGPTModifier": given_settings}
