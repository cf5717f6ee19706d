import textwrap

import pytest

import workbench as wb
from workbench.errors import RecipeError

CLEAN = """\
# Café recipe
my_stage:
  my_modifiers:
    SparseGPTModifier:
      mask_structure: "2:4"
      dampening_frac: 0.01
    GPTQModifier:
      scheme: W4A16
      ignore: ['lm_head', "re:.*gate$"]
"""
PASTED = {
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "BOM": "\ufeff" + CLEAN,
    "blank lines": CLEAN.replace("\n", "  \n\n\t\n"),
    "tabs": CLEAN.replace("  ", "\t"),
    "tabs for every four spaces": CLEAN.replace("    ", "\t"),
    "one line with a tab": CLEAN.replace("      mask", "\tmask"),
    "tab after a colon": CLEAN.replace(": ", ":\t"),
    "non-breaking spaces": CLEAN.replace(" ", "\xa0"),
    "zero-width spaces": CLEAN.replace("scheme", "\u200bscheme"),
    "curly quotes": CLEAN.replace('"2:4"', "\u201c2:4\u201d").replace("'lm_head'", "\u2018lm_head\u2019"),
    "indented": textwrap.indent(CLEAN, "    "),
    "fenced": f"```yaml\n{CLEAN}```",
    "document marks": f"---\n{CLEAN}...\n",
    "an empty document after it": f"{CLEAN}---\n",
    "a YAML 1.1 directive": "%YAML 1.1\n---\n" + CLEAN.replace('"2:4"', "2:4"),
    "lowercase scheme": CLEAN.replace("W4A16", "w4a16"),
    "exponent": CLEAN.replace("0.01", "1e-2"),
    "quoted number": CLEAN.replace("0.01", "'0.01'"),
    "unquoted 2:4": CLEAN.replace('"2:4"', "2:4"),
}


@pytest.mark.parametrize("spelling", PASTED)
def test_pasted_text_and_files_equal_the_clean_recipe(tmp_path, spelling):
    path = tmp_path / "recipe.yaml"
    path.write_bytes(PASTED[spelling].encode())
    assert wb.Recipe.load(PASTED[spelling]) == wb.Recipe.load(path) == wb.Recipe.load(CLEAN)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("actorder: None", {"actorder": None}),
        ("actorder: off", {"actorder": None}),
        ("keep_tied: Yes", {"keep_tied": True}),
        ("block_size: 010", {"block_size": 10}),
        ("targets: [2024-01-01, 0x10]", {"targets": ["2024-01-01", "0x10"]}),
        ("config_groups: {0: {}}", {"config_groups": {"0": {}}}),
    ],
)
def test_unquoted_values(typed, meant):
    assert wb.Recipe.load(f"GPTQModifier: {{{typed}}}").modifiers[0].written() == meant


def test_merged_steps_run_where_the_merge_is_written():
    recipe = wb.Recipe.load(
        """
        args: [&smooth {SmoothQuantModifier: {}}, &keep {ConstantPruningModifier: {}}]
        modifiers: {<<: *smooth, GPTQModifier: {}, <<: *keep}
        """
    )
    assert [step.method for step in recipe.modifiers] == ["smoothquant", "gptq", "constant"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_encodings(tmp_path, encoding):
    path = tmp_path / "recipe.yaml"
    path.write_bytes(CLEAN.replace("\n", "\r\n").encode(encoding))
    assert wb.Recipe.load(path) == wb.Recipe.load(CLEAN)


@pytest.mark.parametrize("name", ["~/my recipes/2:4 recipe.yaml", "my recipes/2:4 recipe.yaml"])
def test_paths(tmp_path, monkeypatch, name):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    wb.Recipe.load(CLEAN).save(name)
    assert wb.Recipe.load(name) == wb.Recipe.load(CLEAN)


def test_messy_text_keeps_its_line_numbers():
    with pytest.raises(RecipeError, match=r"^line 9: "):
        wb.Recipe.load(PASTED["fenced"].replace("\n", "\r\n").replace("  ", "\t").replace("scheme", "shceme"))


def test_a_tab_that_no_width_explains_is_named():
    with pytest.raises(RecipeError, match="Line 5 is indented with a tab"):
        wb.Recipe.load(CLEAN.replace("      mask", "       \tmask"))


def test_a_tab_whose_width_decides_the_meaning_is_refused():
    text = "GPTQModifier:\n  config_groups:\n    a:\n        weights: {}\n\ttargets: [Linear]"
    with pytest.raises(RecipeError, match=r"line 5: .* depends on a tab's width"):
        wb.Recipe.load(text)


def test_a_binary_file_is_refused(tmp_path):
    (tmp_path / "recipe.yaml").write_bytes(bytes(range(256)))
    with pytest.raises(RecipeError, match="not a text file"):
        wb.Recipe.load(tmp_path)
