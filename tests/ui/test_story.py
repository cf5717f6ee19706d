"""The quickstart, from its one cell to a saved checkpoint, in a real JupyterLab."""

import json
import re
from pathlib import Path

import pytest
import torch
from playwright.sync_api import expect
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.tiny import tiny_checkpoint
from tests.ui.browser import expect_layers, expect_more_memory, press
from tests.ui.gate import Gate, hold_runs
from tests.ui.lab import browser_page, jupyterlab, open_notebook, run_cell
from workbench.api.answers import NEW_TOKENS

REPOSITORY = Path(__file__).parents[2]
HOSTILE = '<img src="data:," onerror="window.ran = true"><script>window.ran = true</script>'


@pytest.mark.slow
def test_from_one_cell_to_a_checkpoint_that_transformers_loads(here, tmp_path):
    # With this seed the answers are long, so rounding is sure to change them.
    model = str(tiny_checkpoint(tmp_path / "models/tiny", num_hidden_layers=3, tie_word_embeddings=False, seed=3))
    gate = Gate(tmp_path / "gate")
    write_quickstart(here, model)
    hold_runs(tmp_path / "home", tmp_path / "gate")
    with jupyterlab(here, tmp_path / "home", PYTHONPATH=str(REPOSITORY)) as address, browser_page() as page:
        open_notebook(page, address("quickstart.ipynb"))
        run_cell(page, 0)
        bench = page.locator(".wb")

        bench.get_by_label("Preset").select_option(label="FP8: FP8 weights and activations")
        expect(bench.locator(".wb-plan")).to_contain_text("it needs no data")
        bench.get_by_label("Preset").select_option(label="W4A16: 4-bit weights (GPTQ)")
        expect(bench.locator(".wb-plan")).to_contain_text("by GPTQ")
        bench.get_by_role("button", name="Run", exact=True).click()

        for block in (1, 2):
            expect(bench.locator(".wb-doing")).to_contain_text(f"{block + 1} of 3: model.layers.{block}")
            expect_layers(bench, block)
            expect_more_memory(bench)
            expect(bench.locator(".wb-progress")).to_have_attribute("data-outcome", "running")
            expect(bench.locator(".wb-result")).not_to_contain_text("KL divergence")
            if block == 1:
                bench.locator('[data-plot="error"] [data-series="down_proj"]').click(force=True)
                expect(bench.locator(".wb-run .wb-portrait")).to_contain_text("model.layers.0.")
                expect(bench.locator(".wb-map .wb-selected")).to_have_count(1)
            gate.let_through(block)

        expect(bench.locator(".wb-progress")).to_have_attribute("data-outcome", "done")
        expect_layers(bench, 3)
        expect(bench.locator(".wb-result")).to_contain_text("KL divergence")

        press(bench, "Save as", "Save Run 1")
        expect(bench.locator(".wb-save")).to_contain_text("Saved Run 1 to tiny-run-1 and verified it.")

        press(bench, "Answers")
        expect(bench.locator(".wb-answer mark")).to_have_count(2)
        cards = [bench.locator(f'.wb-answer[data-model="{side}"]') for side in ("original", "compressed")]
        left, right = (card.bounding_box() for card in cards)
        assert left["y"] == right["y"] and left["x"] + left["width"] <= right["x"]
        for card in cards:
            expect(card).to_contain_text("Hello my name is")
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
        press(bench, "Open a checkpoint")
        opened.get_by_label("Checkpoint", exact=True).fill("tiny-run-1")
        opened.get_by_role("button", name="Inspect").click()
        expect(opened).to_contain_text("21 layers: int4")
        opened.get_by_role("button", name="Decompress").click()
        expect(opened).to_contain_text("Decompressed to tiny-run-1-dense and verified.")

    saved = here / "tiny-run-1"
    scheme = json.loads((saved / "config.json").read_text())["quantization_config"]["config_groups"]["group_0"]
    assert scheme["weights"]["num_bits"] == 4
    expected = [stock_answer(folder) for folder in (model, saved)]
    assert all(expected) and expected[0] != expected[1]
    assert [visible_characters(answer) for answer in shown] == expected
    assert stock_answer(here / "tiny-run-1-dense") == expected[1]


def write_quickstart(folder, model):
    notebook = (REPOSITORY / "notebooks" / "quickstart.ipynb").read_text()
    assert "HuggingFaceTB/SmolLM2-135M-Instruct" in notebook
    (folder / "quickstart.ipynb").write_text(notebook.replace("HuggingFaceTB/SmolLM2-135M-Instruct", model))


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
