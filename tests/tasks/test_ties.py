"""transformers ties T5's head to its table unless the files hold one that differs, as those of FLAN-T5 do."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSeq2SeqLM

import workbench as wb
from tests.formats.samples import stored
from tests.runs import distance, run, train
from tests.tasks.models import sentences, text_model
from workbench.errors import RecipeError

TABLES = {"shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "lm_head.weight"}


@pytest.fixture(scope="module", params=["own head", "tied"])
def source(request, tmp_path_factory):
    """With a config as those on the Hub have it, where tie_word_embeddings also turns the scaling of outputs on."""
    folder = text_model(tmp_path_factory.mktemp("t5"), "t5", "AutoModelForSeq2SeqLM")
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    del config["scale_decoder_outputs"]
    if request.param == "own head":
        config["tie_word_embeddings"] = False
        tensors["lm_head.weight"] = tensors["shared.weight"].flip(0) / 8
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def loaded(folder):
    return AutoModelForSeq2SeqLM.from_pretrained(folder)


@torch.no_grad()
def logits(model):
    ids = torch.arange(10, 30)[None]
    return model(input_ids=ids, decoder_input_ids=ids).logits


def filled(source, out):
    wb.decompress(run(source, "w8a16", out.with_name("first")).folder, model=(model := loaded(source)))
    return wb.save(model, out)


def trained(source, out):
    recipe = [wb.QuantizationModifier(scheme="W8A16", ignore=["lm_head"]), wb.LogitDistillationModifier()]
    return train(source, recipe, out, dataset=sentences(8), max_steps=1, learning_rate=1e-5).folder


WAYS = {
    "a folder": lambda source, out: run(source, "w8a16", out).folder,
    "a loaded model": lambda source, out: run(loaded(source), "w8a16", out).folder,
    "load and save": lambda source, out: wb.save(wb.load(run(source, "w8a16", out.with_name("first")).folder), out),
    "decompress": lambda source, out: wb.decompress(run(source, "w8a16", out.with_name("first")).folder, out),
    "a filled model": filled,
    "training": trained,
}


@pytest.mark.parametrize("way", WAYS)
def test_the_head_is_neither_lost_nor_doubled(source, out, way):
    folder = WAYS[way](source, out)
    assert stored(folder).keys() & TABLES == stored(source).keys() & TABLES
    assert distance(logits(loaded(folder)), logits(loaded(source))) < 0.05
    assert wb.verify(folder).problems == []


@pytest.mark.parametrize("saved", [None, ["lm_head"]])
def test_an_adapter_leaves_the_same_head_as_in_peft(source, tmp_path, out, saved):
    import peft

    settings = peft.LoraConfig(task_type="SEQ_2_SEQ_LM", init_lora_weights=False, modules_to_save=saved)
    model = peft.get_peft_model(loaded(source), settings).eval()
    if saved:
        model.lm_head.modules_to_save["default"].weight.data.mul_(-1)
    model.save_pretrained(tmp_path / "adapter")
    assert distance(logits(loaded(wb.decompress(tmp_path / "adapter", out))), logits(model)) < 1e-4
    assert stored(out).keys() & TABLES == stored(source).keys() & TABLES | {f"{x}.weight" for x in saved or ()}


@pytest.mark.parametrize("target", ["lm_head", "Embedding"])
def test_changing_the_head_or_the_table_is_refused(source, target):
    with pytest.raises(RecipeError, match="whatever its config says"):
        wb.plan(source, wb.QuantizationModifier(scheme="W8A16", targets=[target], ignore=[]))
