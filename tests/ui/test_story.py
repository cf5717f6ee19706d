"""The quickstart, from its one cell to a saved checkpoint, in a real JupyterLab."""

import json
import re
from pathlib import Path

import pytest
import torch
from playwright.sync_api import expect
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.ui.gate import Gate, hold_runs
from tests.ui.lab import browser_page, jupyterlab, open_notebook, run_cell
from workbench.api.answers import NEW_TOKENS

REPOSITORY = Path(__file__).parents[2]
LAYERS_PER_BLOCK = 7
HOSTILE = '<img src="data:," onerror="window.ran = true"><script>window.ran = true</script>'


@pytest.mark.slow
def test_from_one_cell_to_a_checkpoint_that_transformers_loads(model, here, tmp_path):
    gate = Gate(tmp_path / "gate")
    write_quickstart(here, model)
    hold_runs(tmp_path / "home", tmp_path / "gate")
    with jupyterlab(here, tmp_path / "home", PYTHONPATH=str(REPOSITORY)) as address, browser_page() as page:
        open_notebook(page, address("quickstart.ipynb"))
        run_cell(page, 0)
        bench = page.locator(".wb")

        bench.get_by_label("Preset").select_option(label="FP8: FP8 weights and activations")
        expect(bench.locator(".wb-plan")).to_contain_text("this recipe needs no data")
        bench.get_by_label("Preset").select_option(label="W4A16: 4-bit weights (GPTQ)")
        expect(bench.locator(".wb-plan")).to_contain_text("by GPTQ")
        bench.get_by_role("button", name="Run", exact=True).click()

        memory_points = 0
        for block in (1, 2):
            expect(bench.locator(".wb-doing")).to_contain_text(f"model.layers.{block} ({block + 1} of 3)")
            ring = block - 1
            for plot in ("x2y2", "x3y3"):
                expect(bench.locator(f".subplot.{plot} .point")).to_have_count(block * LAYERS_PER_BLOCK + ring)
            memory_points = more_memory_points(page, than=memory_points)
            expect(bench.locator(".wb-progress")).to_have_attribute("data-outcome", "running")
            expect(bench.locator(".wb-result")).to_be_hidden()
            if block == 1:
                bench.locator(".subplot.x2y2 .point").last.click(force=True, delay=100)
                expect(bench.locator(".wb-portrait")).to_contain_text("model.layers.0.")
                expect(bench.locator(".wb-map .wb-selected")).to_have_count(1)
            gate.let_through(block)

        expect(bench.locator(".wb-progress")).to_have_attribute("data-outcome", "done")
        expect(bench.locator(".subplot.x2y2 .point")).to_have_count(3 * LAYERS_PER_BLOCK + ring)
        expect(bench.locator(".wb-result")).to_contain_text("KL divergence")

        bench.locator(".wb-save").get_by_role("button", name="Save").click()
        expect(bench.locator(".wb-save")).to_contain_text("Saved to tiny-w4a16 and verified.")

        cards = [bench.locator(f'.wb-answer[data-model="{side}"]') for side in ("original", "compressed")]
        left, right = (card.bounding_box() for card in cards)
        assert left["y"] == right["y"] and left["x"] + left["width"] <= right["x"]
        for card in cards:
            expect(card).to_contain_text("Hello my name is")
        expect(bench.locator(".wb-answer mark")).to_have_count(2)
        shown = [card.locator(".wb-continuation").text_content() for card in cards]

        bench.get_by_label("Prompt").fill(HOSTILE)
        bench.get_by_role("button", name="Generate").click()
        expect(cards[1]).to_contain_text(HOSTILE)
        bench.get_by_role("button", name="Token by token").click()
        expect(bench.locator(".wb-tokens")).to_contain_text(HOSTILE)
        token = bench.locator(".wb-token").filter(has=page.locator(".wb-piece", has_text=re.compile(r"\w"))).first
        expect(token.get_by_role("tooltip")).to_be_hidden()
        token.hover()
        expect(token.get_by_role("tooltip")).to_contain_text(re.compile(r"KL.*Compressed.*Original.*%", re.DOTALL))
        assert page.evaluate("window.ran") is None

        opened = bench.locator(".wb-checkpoint")
        opened.get_by_role("button", name="Open a checkpoint").click()
        opened.get_by_label("Checkpoint", exact=True).fill("tiny-w4a16")
        opened.get_by_role("button", name="Inspect").click()
        expect(opened).to_contain_text("21 layers: int4")
        opened.get_by_role("button", name="Decompress").click()
        expect(opened).to_contain_text("Decompressed to tiny-w4a16-dense and verified.")

    saved = here / "tiny-w4a16"
    scheme = json.loads((saved / "config.json").read_text())["quantization_config"]["config_groups"]["group_0"]
    assert scheme["weights"]["num_bits"] == 4
    expected = [stock_answer(folder) for folder in (model, saved)]
    assert all(expected) and expected[0] != expected[1]
    assert [visible_characters(answer) for answer in shown] == expected
    assert stock_answer(here / "tiny-w4a16-dense") == expected[1]


def write_quickstart(folder, model):
    notebook = (REPOSITORY / "notebooks" / "quickstart.ipynb").read_text()
    assert "HuggingFaceTB/SmolLM2-135M-Instruct" in notebook
    (folder / "quickstart.ipynb").write_text(notebook.replace("HuggingFaceTB/SmolLM2-135M-Instruct", model))


def more_memory_points(page, than):
    count = "document.querySelector('.wb .js-plotly-plot').data.find(trace => trace.name === 'RAM').x.length"
    page.wait_for_function(f"{count} > {than}")
    expect(page.locator(".wb .subplot.xy .js-line").first).to_have_attribute("d", re.compile(r"\d"))
    return page.evaluate(count)


def stock_answer(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer("Hello my name is", return_tensors="pt")["input_ids"]
    output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW_TOKENS, do_sample=False)
    return visible_characters(tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True))


def visible_characters(text):
    """A random model writes control characters, which a browser drops or rewrites."""
    return "".join(filter(str.isprintable, text))
