"""Cuts of models that do not only write text, and of sources that are no plain checkpoint."""

import json

import pytest
import torch
import transformers

import workbench as wb
from tests.adapters.conftest import originals  # noqa: F401
from tests.runs import PROMPT, distance, run, stock, weights_of
from tests.tasks import models
from workbench.errors import RecipeError

BOTH = wb.DepthPruningModifier(drop=[1]) + wb.WidthPruningModifier(sparsity=0.25)


@torch.no_grad()
@pytest.mark.parametrize(
    ("family", "auto"), [("bert", "AutoModelForSequenceClassification"), ("t5", "AutoModelForSeq2SeqLM")]
)
def test_a_classifier_and_an_encoder_decoder_lose_neurons(tmp_path, out, family, auto):
    source = models.text_model(tmp_path / "source", family, auto)
    result = run(source, wb.WidthPruningModifier(sparsity=0.125), out, dataset=models.sentences(80), evaluate=True)
    more = {"decoder_input_ids": PROMPT} if family == "t5" else {}
    found, wanted = (stock(x, auto=getattr(transformers, auto))(PROMPT, **more).logits for x in (out, source))
    assert 0 < distance(found, wanted) < 0.4 and result.output_bytes < result.source_bytes
    assert result.quality.kl > 0 and result.sample is None
    if family == "t5":
        with pytest.raises(RecipeError, match="an encoder and a decoder"):
            wb.plan(source, BOTH)


def test_an_embedder_stays_one(tmp_path, out):
    result = run(models.embedder(tmp_path / "source"), BOTH, out, dataset=models.sentences(80), evaluate=True)
    assert 0.25 < result.quality.cosine < 1 and (out / "modules.json").exists()
    assert stock(out, auto=transformers.AutoModel).config.num_hidden_layers == 1


def test_a_vision_model_is_cut_on_its_images_and_keeps_its_tower(tmp_path, out):
    source = models.vision_model(tmp_path / "source", "llava")
    result = run(source, BOTH, out, dataset=models.picture_rows(12), evaluate=True)
    before, after = (json.loads((x / "config.json").read_text()) for x in (source, out))
    assert after["vision_config"] == before["vision_config"] and result.quality.kl > 0
    model = stock(out, auto=transformers.AutoModelForImageTextToText)
    assert len(model.model.language_model.layers) == before["text_config"]["num_hidden_layers"] - 1


def test_an_adapter_is_cut_as_its_merged_model_is(originals, tmp_path):  # noqa: F811
    found, wanted = (run(originals / name, BOTH, tmp_path / name).folder for name in ("adapter", "merged"))
    assert weights_of(found)["model.safetensors"] == weights_of(wanted)["model.safetensors"]


def test_a_pruned_source_is_told_of(four_blocks, tmp_path):
    pruned = run(four_blocks(), wb.MagnitudePruningModifier(sparsity=0.5), tmp_path / "pruned").folder
    assert any("lose their zeros" in str(x) for x in run(pruned, BOTH, tmp_path / "cut").warnings)


def test_a_cut_is_repeated_to_the_same_bytes(four_blocks, tmp_path):
    first = run(four_blocks(), BOTH, tmp_path / "first", dataset=None, num_calibration_samples=4, max_seq_length=32)
    assert wb.rerun(first.folder, output_dir=tmp_path / "again", on_event=[].append).is_identical
