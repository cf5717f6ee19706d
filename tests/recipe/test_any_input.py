"""Whatever comes in, the outcome is a recipe that loads back equal, or a WorkbenchError."""

from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

import workbench as wb
from workbench.recipe.catalogue import MODIFIERS
from workbench.recipe.schemes import ConfigGroup, QuantizationArgs
from workbench.recipe.sources import presets

EXAMPLES = settings(max_examples=200, deadline=None, database=None, suppress_health_check=list(HealthCheck))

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


def check(source):
    try:
        recipe = wb.Recipe.load(source)
    except wb.WorkbenchError as error:
        assert str(error)
    else:
        assert wb.Recipe.load(recipe.to_yaml()) == recipe


@seed(0)
@EXAMPLES
@given(steps, values)
def test_any_settings(step, value):
    check(step)
    check({"a_stage": {"run_type": value, "a_modifiers": step}})
    check({"a_stage": {"a_modifiers": value}})


@seed(0)
@EXAMPLES
@given(groups)
def test_any_config_group(group):
    check({"GPTQModifier": {"config_groups": {"a": group}}})


@seed(0)
@EXAMPLES
@given(
    st.sampled_from(list(presets())),
    st.lists(st.tuples(st.integers(0, 400), st.integers(0, 9), st.sampled_from(SYMBOLS + WORDS)), max_size=4),
)
def test_any_edit_of_a_preset(name, edits):
    text = wb.Recipe.load(name).to_yaml()
    for place, removed, inserted in edits:
        place %= len(text)
        text = text[:place] + inserted + text[place + removed :]
    check(text)
