"""Editing a recipe's steps without changing anything else about it."""

from dataclasses import replace
from typing import Literal

import pytest
from pydantic import Field

import workbench as wb
from workbench.errors import RecipeError
from workbench.recipe.catalogue import MODIFIERS
from workbench.recipe.draft import Draft, FormField, fields_of
from workbench.recipe.modifiers import Modifier
from workbench.recipe.schemes import USUAL_SCHEMES, scheme_names
from workbench.recipe.sources import presets

TWO_STAGES = """\
# Mine.
version: 'draft #1'
sparse_stage:
  run_type: oneshot
  some_modifiers:
    # First.
    SparseGPTModifier:
      percdamp: 0.1  # More than usual.
      mask_structure: 2:4
      ignore: ['re:.*q_proj']
quant_stage:
  other_modifiers:
    - GPTQModifier:
        config_groups:
          # The only group.
          group_0: {targets: [Linear], weights: {num_bits: 4, group_size: 32}}
"""
COMMENTS = ["# Mine.", "# First.", "# More than usual.", "# The only group."]


def switched(draft, index, enabled):
    steps = [replace(step, enabled=enabled) if at == index else step for at, step in enumerate(draft.steps)]
    return replace(draft, steps=tuple(steps))


@pytest.mark.parametrize("text", [TWO_STAGES, "GPTQModifier: {scheme: W4A16}", *(p.text for p in presets().values())])
def test_writing_a_draft_keeps_the_recipe(text):
    written = Draft.read(text).text()
    assert wb.Recipe.load(written) == wb.Recipe.load(text)
    assert Draft.read(written).text() == written


def test_comments_are_kept_once_each():
    written = Draft.read(TWO_STAGES).text()
    assert [line.strip() for line in written.split("\n") if line.strip().startswith("#")] == COMMENTS
    assert "# More than usual.\n      dampening_frac: 0.1" in written


@pytest.mark.parametrize("pattern", ["re:.*(?!x)", "'\U0001f600\U0001f600 #a'"])
def test_a_comment_is_told_from_the_pattern_before_it(pattern):
    (step,) = Draft.read(f"GPTQModifier: # \U0001f600\n  ignore: [{pattern}] # Mine.").steps
    assert step.comments == {None: ["# \U0001f600"], "ignore": ["# Mine."]}


def test_a_half_made_recipe_is_still_a_draft():
    draft = Draft.read("a_stage:\n  a_modifiers:\n  b_modifiers:\n    GPTQModifer: {schem: 4}")
    assert [(step.kind, step.settings) for step in draft.steps] == [("GPTQModifer", {"schem": 4})]
    assert Draft.read("# Nothing yet.").text() == "# Nothing yet."


@pytest.mark.parametrize("text", [TWO_STAGES, presets()["w8a8"].text])
@pytest.mark.parametrize("index", [0, 1])
def test_a_step_that_is_off_is_skipped_by_readers_and_comes_back_whole(text, index):
    off = switched(Draft.read(text), index, False).text()
    assert wb.Recipe.load(off).modifiers == (wb.Recipe.load(text).modifiers[1 - index],)
    assert [step.enabled for step in Draft.read(off).steps] == [index != 0, index != 1]
    assert wb.Recipe.load(switched(Draft.read(off), index, True).text()) == wb.Recipe.load(text)


def test_a_line_leads_to_its_step_and_setting():
    draft = Draft.read(TWO_STAGES)
    assert [draft.place_of(line) for line in (2, 7, 9, 16)] == [
        None,
        (0, None),
        (0, "mask_structure"),
        (1, "config_groups"),
    ]


@pytest.mark.parametrize("text", ["w4a16", "a_stage:\n  GPTQModifier: {}", "a_stage: {b_modifiers: {X: 3}}", "a: ["])
def test_text_that_would_not_survive_is_refused(text):
    with pytest.raises(RecipeError):
        Draft.read(text)


def test_a_new_modifier_gets_a_form_from_its_schema():
    class Novel(Modifier):
        rank: int = Field(default=8, examples=[16])
        """How many directions to keep."""
        side: Literal["left", "right"] | None = "left"

    rank, ignore, *rest = fields_of(Novel)
    assert (rank.name, rank.help, rank.default, rank.prominent) == ("rank", "How many directions to keep.", 8, True)
    assert ignore.kind == "patterns"
    assert (rest[-1].kind, rest[-1].choices, rest[-1].prominent) == ("choice", ("left", "right", None), False)


@pytest.mark.parametrize("modifier", MODIFIERS.values())
def test_every_step_starts_valid_and_explains_every_setting(modifier):
    assert modifier(**modifier.starting_settings).written() == modifier.starting_settings
    assert all(field.help for field in fields_of(modifier))


def test_the_schemes_on_offer_exist():
    assert set(USUAL_SCHEMES) <= set(scheme_names())


@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [
        ("patterns", r"lm_head, re:.*layers\.[0-3]{1,2}\..*", ["lm_head", r"re:.*layers\.[0-3]{1,2}\..*"]),
        ("patterns", "[]", []),
        ("patterns", "['re:a,b']", ["re:a,b"]),
        ("value", "2:4", "2:4"),
        ("value", "0.5", 0.5),
        ("value", "{W4A16: [Linear]}", {"W4A16": ["Linear"]}),
        ("value", "{oops", "{oops"),
        ("nested", "num_bits: 8\ntype: float", {"num_bits": 8, "type": "float"}),
    ],
)
def test_a_field_reads_and_writes_its_text(kind, text, value):
    field = FormField("setting", kind)
    assert (field.from_text(text), field.to_text(value)) == (value, text)
