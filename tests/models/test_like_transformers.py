"""Corners in which `from_pretrained`, `save_pretrained` and `generate` do more than one would think."""

import json

import pytest
from transformers import CompileConfig

import workbench as wb
from tests.runs import distance, logits, run, stock
from tests.tiny import tiny_checkpoint


def changed(folder, name="config.json", **settings):
    (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | settings))
    return folder


@pytest.mark.slow
def test_a_mistral_with_alternating_attention_is_read_as_transformers_reads_it(tmp_path):
    source = tiny_checkpoint(tmp_path / "source", "mistral", sliding_window=4)
    changed(source, layer_types=["full_attention", "sliding_attention"])
    for folder in (source, run(source, "w4a16", tmp_path / "out").folder):
        assert distance(logits(wb.load(folder)), logits(stock(folder))) < 1e-4


def test_weights_under_another_name_are_not_mistaken_for_the_usual_ones(tmp_path):
    with pytest.raises(wb.WorkbenchError, match="remove transformers_weights"):
        wb.load(changed(tiny_checkpoint(tmp_path), transformers_weights="other.safetensors"))


def test_generation_settings_survive_loading_and_saving(tmp_path):
    source = changed(tiny_checkpoint(tmp_path / "source"), repetition_penalty=1.5)
    (source / "generation_config.json").unlink()
    model = wb.load(run(source, "w8a16", tmp_path / "out").folder)
    model.generation_config.compile_config = CompileConfig()
    assert stock(wb.save(model, tmp_path / "again")).generation_config.repetition_penalty == 1.5


def test_answers_are_greedy_whatever_the_checkpoint_asks_for(tmp_path):
    result = run(tiny_checkpoint(tmp_path / "source"), "w8a16", tmp_path / "out")
    greedy = result.generate("Hello", 8)
    changed(result.folder, "generation_config.json", repetition_penalty=9.0, num_beams=3, return_dict_in_generate=True)
    assert wb.Result(result.folder).generate("Hello", 8) == greedy
