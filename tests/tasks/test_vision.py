"""Models that see are calibrated, measured and previewed on images. Stock transformers is the judge."""

import pytest
import torch
from transformers import AutoModelForImageTextToText

import workbench as wb
from tests.runs import finish, in_block, run, stock, stop, train, weights_of
from tests.tasks.models import picture_rows, pictures, sentences, vision_model, vision_processor

ROWS, HELD_OUT = picture_rows(24), picture_rows(6, seed=50)


def processed(row, family="llava", answered=True):
    processor = vision_processor(family)
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": row["question"]}]}]
    chat += [{"role": "assistant", "content": row["answer"]}] * answered
    text = processor.apply_chat_template(chat, tokenize=False, add_generation_prompt=not answered)
    return processor(text=[text], images=[[row["image"]]], add_special_tokens=False, return_tensors="pt")


@torch.no_grad()
def stock_kl(folder, base, family="llava"):
    """Over the positions that predict text from text."""
    models, each = [stock(source, auto=AutoModelForImageTextToText) for source in (base, folder)], []
    for row in HELD_OUT:
        inputs = processed(row, family)
        log_p, log_q = (model(**inputs).logits[0, :-1].log_softmax(-1) for model in models)
        is_text = inputs["input_ids"][0] != 262
        each.append((log_p.exp() * (log_p - log_q)).sum(-1)[is_text[:-1] & is_text[1:]])
    return float(torch.cat(each).mean())


@pytest.mark.parametrize("family", ["llava", "gemma3", "qwen3_vl", "qwen3_5"])
def test_the_kl_on_images_is_that_of_stock_transformers(family, tmp_path, out):
    source = vision_model(tmp_path / "source", family)
    result = run(source, "w4a16", out, dataset=ROWS)
    assert result.data.rows_with_media == 24 and "(24 with images or sound)" in str(result)
    quality = wb.evaluate(out, source, HELD_OUT)
    assert quality.kl == pytest.approx(stock_kl(out, source, family), rel=2e-3)
    assert quality.rows == 6


def test_images_calibrate_better_for_images_than_their_text_does(llava, tmp_path):
    recipe = wb.GPTQModifier(scheme="W3A16", ignore=["lm_head"])
    seeing = run(llava, recipe, tmp_path / "seeing", dataset=ROWS, save_compressed=False)
    blind = run(llava, recipe, tmp_path / "blind", dataset=ROWS, remove_columns="image", save_compressed=False)
    assert "The rows are text alone" in str(blind) and "The rows are text alone" not in str(seeing)
    assert stock_kl(seeing.folder, llava) < 0.9 * stock_kl(blind.folder, llava)


def test_a_tower_that_the_recipe_names_is_calibrated_by_images_and_rounded_without(llava, tmp_path):
    recipe = wb.GPTQModifier(scheme="W4A16", targets=["re:.*(vision_tower|multi_modal_projector).*"])
    seeing = run(llava, recipe, tmp_path / "seeing", dataset=ROWS)
    blind = run(llava, recipe, tmp_path / "blind", dataset=sentences(24))
    rounded = seeing.layers.name[seeing.layers.method != "gptq"]
    assert all(rounded.str.endswith("position_embedding")) and set(blind.layers.method) == {"rtn"}
    assert any("rounded to nearest" in warning for warning in blind.warnings)
    assert stock_kl(seeing.folder, llava) < 0.8 * stock_kl(blind.folder, llava)


@pytest.mark.parametrize("recipe", ["w4a16", wb.GPTQModifier(scheme="W4A16", ignore=["lm_head"], effort="best")])
def test_a_stopped_run_resumes_to_the_same_bytes(recipe, tmp_path, out):
    source = vision_model(tmp_path / "source", "qwen3_vl")
    whole = run(source, recipe, tmp_path / "whole", dataset=ROWS[:6])
    stop(in_block(1), source, recipe, out, dataset=ROWS[:6])
    result, blocks = finish(source, recipe, out, dataset=ROWS[:6])
    assert blocks == [1, 2] and weights_of(result.folder) == weights_of(whole.folder)


def test_other_images_do_not_resume_a_run(llava):
    changed = [row | {"image": image} for row, image in zip(ROWS, pictures(24, seed=9), strict=True)]
    first, second = (wb.plan(llava, "w4a16", dataset=rows).data for rows in (ROWS, changed))
    assert first.lengths == second.lengths and first.fingerprint != second.fingerprint


def test_quality_is_measured_on_images_even_if_no_row_is_spare(llava, out):
    result = run(llava, wb.SmoothQuantModifier() + wb.Recipe.load("w8a8"), out, dataset=ROWS[:20], evaluate=True)
    assert (result.data.rows_used, result.quality.rows, result.quality.text) == (16, 4, "the given list")


def test_text_and_images_mix_in_a_fit_and_a_training(llava, out):
    rows = [*ROWS[:12], *sentences(12)]
    assert not wb.sensitivity(llava, dataset=rows, on_event=[].append).unreached
    recipe = wb.QuantizationModifier(scheme="W3A16", ignore=["lm_head"]) + wb.LogitDistillationModifier(orig_scale=0)
    first, *_, last = train(llava, recipe, out, dataset=rows, max_steps=6, learning_rate=3e-4).history.kl.dropna()
    assert last < first


def test_the_preview_answers_about_a_picture_as_stock_transformers_does(tmp_path, out):
    source, row = vision_model(tmp_path / "source", "qwen3_vl"), HELD_OUT[0]
    result = run(source, "w4a16", out, dataset=ROWS[:4])
    row["image"].save(tmp_path / "picture.png")
    (answers,) = wb.preview(out, source, row["question"], image=tmp_path / "picture.png", max_new_tokens=6)
    inputs = processed(row, "qwen3_vl", answered=False)
    for folder, answer in ((source, answers.original), (out, answers.compressed)):
        ids = stock(folder, auto=AutoModelForImageTextToText).generate(**inputs, max_new_tokens=6, do_sample=False)
        assert answer == result.tokenizer.decode(ids[0, -6:], skip_special_tokens=True)
    assert len(answers.tokens) == 6
    assert result.generate(row["question"], 6, image=row["image"]) == answers.compressed


def test_a_model_without_a_tower_refuses_a_picture(llama, out):
    with pytest.raises(wb.WorkbenchError, match="this model takes only text"):
        wb.plan(llama, "w4a16", dataset=ROWS)
    with pytest.raises(wb.WorkbenchError, match="does not take an image"):
        wb.preview(llama, llama, "What is this?", image=ROWS[0]["image"])
