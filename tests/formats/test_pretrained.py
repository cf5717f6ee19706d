import pytest
import torch
from transformers import AutoTokenizer, PreTrainedModel

import workbench as wb
from tests.models.formats import quantized_checkpoint
from tests.models.loaded import HEAD, assert_same, assert_sharded, shards, stored, values
from tests.tiny import tiny_model


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return quantized_checkpoint(tmp_path_factory.mktemp("source"))


@pytest.fixture
def model(source):
    return wb.load(source)


def test_the_keywords_of_llm_compressors_scripts(model, source, tmp_path):
    options = {"skip_compression_stats": True, "skip_sparsity_compression_stats": False, "max_shard_size": "40KB"}
    model.save_pretrained(str(tmp_path / "packed"), save_compressed=True, **options)
    assert_sharded(tmp_path / "packed", 40_000)
    assert_same(stored(tmp_path / "packed"), stored(source))
    model.save_pretrained(tmp_path / "dense", save_compressed=False, safe_serialization=False)
    assert [path.name for path in shards(tmp_path / "dense")] == ["pytorch_model.bin"]
    assert_same(stored(tmp_path / "dense"), {name: tensor for name, tensor in values(model).items() if name != HEAD})


def test_the_models_tokenizer_may_be_saved_first_and_a_changed_one_afterwards(model, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(model.name_or_path)
    tokenizer.save_pretrained(tmp_path)
    first = (tmp_path / "tokenizer_config.json").read_bytes()
    model.save_pretrained(tmp_path)
    assert (tmp_path / "tokenizer_config.json").read_bytes() == first and wb.verify(tmp_path)
    tokenizer.chat_template = "Mine."
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(wb.WorkbenchError, match=r"chat_template\.jinja"):
        model.save_pretrained(tmp_path, overwrite=True)
    assert (tmp_path / "chat_template.jinja").read_text() == "Mine."


def test_other_models_keep_transformers_own_method(model):
    assert tiny_model().save_pretrained.__func__ is PreTrainedModel.save_pretrained


def test_only_the_main_process_writes(model, tmp_path):
    model.save_pretrained(tmp_path / "saved", is_main_process=False)
    assert not list(tmp_path.iterdir())


def test_a_state_dict_must_be_the_models_own(model, source, tmp_path):
    model.save_pretrained(tmp_path / "own", state_dict=model.state_dict())
    model.save_pretrained(tmp_path / "copied", state_dict=values(model))
    assert_same(stored(tmp_path / "copied"), stored(source))
    with pytest.raises(wb.WorkbenchError, match="not this model's own"):
        model.save_pretrained(tmp_path / "other", state_dict=values(tiny_model(dtype=torch.bfloat16, seed=1)))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"save_compresed": True}, "Did you mean 'save_compressed'"), ({"variant": "fp16"}, "cannot save with variant")],
)
def test_settings_that_would_be_ignored_are_refused(model, options, message, tmp_path):
    with pytest.raises(wb.WorkbenchError, match=message):
        model.save_pretrained(tmp_path / "saved", **options)
