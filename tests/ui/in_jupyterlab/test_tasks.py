"""Models that see or embed, in a real JupyterLab."""

import pytest
from playwright.sync_api import expect

import workbench as wb
from tests.tasks import models
from tests.ui.browser import enter, press, run_to_its_end

pytestmark = pytest.mark.slow


def run_on(lab, bench, model, a_layer):
    lab.gate.let_through()
    enter(bench, "Model", str(model))
    expect(bench).to_contain_text(a_layer)
    run_to_its_end(bench, "Run 1")
    press(bench, "Answers")
    return next(lab.root.glob("workbench-runs/2*"))


def test_the_preview_answers_about_an_uploaded_picture(lab, lab_bench, tmp_path):
    source = models.vision_model(tmp_path / "llava", "llava")
    models.pictures(1)[0].save(picture := tmp_path / "picture.png")
    folder = run_on(lab, lab_bench, source, "vision_tower")
    expect(lab_bench.get_by_label("Recording")).to_be_hidden()
    with lab.page.expect_file_chooser() as chooser:
        lab_bench.locator(".wb-preview").get_by_role("button", name="Upload").first.click()
    chooser.value.set_files(picture)
    expect(lab_bench.locator(".wb-thumbnail").first).to_be_visible()
    lab_bench.get_by_label("New tokens").fill("6")
    enter(lab_bench, "Prompt", "What is this?")
    (wanted,) = wb.preview(folder, source, "What is this?", image=picture, max_new_tokens=6)
    shown = lab_bench.locator('[data-model="compressed"] .wb-continuation')
    expect(shown).to_have_text(wanted.compressed)


def test_an_embedding_run_is_shown_by_its_cosine(lab, lab_bench, tmp_path):
    folder = run_on(lab, lab_bench, models.embedder(tmp_path / "embedder"), "pooler.dense")
    expect(lab_bench.locator(".wb-preview")).to_contain_text("Cosine 0.9")
    expect(lab_bench.get_by_label("New tokens")).to_be_hidden()
    press(lab_bench, "Compare")
    expect(lab_bench.get_by_role("row", name="Run 1")).to_contain_text(
        wb.Result(folder).quality.figures()[0].with_interval
    )
