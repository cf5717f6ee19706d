"""The map of blocks and experts."""

import pytest

import workbench as wb
from tests.tiny import tiny_checkpoint
from tests.ui.gate import PATIENCE_SECONDS
from tests.ui.screen import click, control, markup, section, text, view
from workbench.errors import RecipeError


def test_a_click_drops_a_block_then_spares_it_then_leaves_it_to_the_data(new_bench, model):
    bench = new_bench(model, "w8a16")
    assert bench.plan
    click(bench, cut="model.layers.1")
    assert bench.recipe.modifiers[0] == wb.DepthPruningModifier(drop=[1]) and len(bench.plan.blocks) == 2
    assert "3 to 2 blocks, without 1" in text(bench) and "numbered anew" in text(bench)
    assert '"wb-dropped" data-cut="model.layers.1"' in markup(section(bench, "cuts"))
    click(bench, cut="model.layers.1")
    assert bench.recipe == wb.Recipe.load("w8a16")

    bench.recipe = wb.DepthPruningModifier(sparsity=0.3)
    for wishes in ({"drop": [2]}, {"ignore": ["model.layers.2"]}, {}):
        click(bench, cut="model.layers.2")
        assert bench.recipe.modifiers[0] == wb.DepthPruningModifier(sparsity=0.3, **wishes)
    with pytest.raises(RecipeError, match="no block and no expert"):
        bench.drop(3)


@pytest.mark.slow
def test_blocks_and_experts_are_weighed_and_a_dropped_expert_is_gone(new_bench, here):
    bench = new_bench(str(tiny_checkpoint(here / "mixture", "mixtral")), "w8a16", evaluation_tokens=128)
    assert bench.plan
    control(bench, "Blocks and experts").value = True
    control(bench, "Weigh them").click()
    bench.wait(PATIENCE_SECONDS)
    assert markup(section(bench, "cuts")).count("background-color") == 2 + 2 * 4
    bench.drop(best := max(bench.importance.experts, key=bench.importance.experts.get))
    bench.run()
    bench.wait(PATIENCE_SECONDS)
    assert best in bench.result.cuts[0].removed
    assert "The original writes" in text(section(view(bench, "Runs"), "result"))


@pytest.mark.slow
def test_trying_cuts_keeps_the_recipe_where_fewer_bits_lose_less(new_bench, model):
    bench = view(new_bench(model, "w8a16"), "Fit a size")
    bench.try_cuts(bits=6)
    bench.wait(PATIENCE_SECONDS)
    assert "No cut beats fewer bits" in text(bench) and bench.recipe == wb.Recipe.load("w8a16")
