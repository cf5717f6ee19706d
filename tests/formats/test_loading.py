import copy
import gc
import pickle
import shutil

import pytest
import torch
from accelerate import init_empty_weights
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

import workbench as wb
from tests.formats.samples import quick_only
from tests.models.formats import SCHEMES, quantized_checkpoint
from tests.models.loaded import (
    HEAD,
    PLACES,
    TABLE,
    assert_same,
    config,
    device_map,
    generated,
    logits,
    placed,
    rewrite,
    stock,
    stored,
    values,
)
from tests.tiny import SIZES, tiny_checkpoint, tiny_model

BF16 = torch.bfloat16
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def int4(tmp_path_factory):
    return quantized_checkpoint(tmp_path_factory.mktemp("int4"))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="module")
def own_head(tmp_path_factory):
    """Untied, with its head quantized too."""
    model = tiny_model(dtype=BF16, tie_word_embeddings=False)
    return quantized_checkpoint(tmp_path_factory.mktemp("own-head"), "fp8", model, ignore=())


@pytest.mark.parametrize("scheme", quick_only(SCHEMES, "int4-asymmetric", "w8a8-static", "nvfp4", "kv-cache"))
def test_every_format_runs_as_in_transformers_and_is_saved_as_it_was(scheme, tmp_path):
    source = quantized_checkpoint(tmp_path / "source", scheme)
    model, reference = wb.load(source), stock(source)
    assert torch.equal(logits(model), logits(reference))
    assert generated(model) == generated(reference)
    assert model.state_dict().keys() == tiny_model().state_dict().keys()
    assert model.lm_head.weight is model.model.embed_tokens.weight
    wb.save(model, tmp_path / "again")
    again, before = stored(tmp_path / "again"), stored(source)
    if scheme.endswith("fp4"):
        again, before = map(without_negative_zeros, (again, before))
    assert_same(again, before)
    assert torch.equal(logits(stock(tmp_path / "again")), logits(reference))


def without_negative_zeros(tensors):
    codes = {name: torch.stack([bytes_ & 15, bytes_ >> 4]) for name, bytes_ in tensors.items() if "_packed" in name}
    return tensors | {name: found * (found != 8) for name, found in codes.items()}


@pytest.mark.parametrize("on_disk", [["model.layers.1"], ["lm_head"], ["model.embed_tokens"], list(device_map())])
@pytest.mark.parametrize("kind", ["plain", "int4"])
def test_a_device_map_changes_neither_the_outputs_nor_the_files(kind, on_disk, request, tmp_path):
    source = request.getfixturevalue(kind)
    model = wb.load(source, device_map=device_map(*on_disk), offload_folder=tmp_path / "offload")
    assert any(parameter.is_meta for parameter in model.parameters())
    assert torch.equal(logits(model), logits(stock(source)))
    model.save_pretrained(tmp_path / "again")
    assert_same(stored(tmp_path / "again"), stored(source))
    assert config(tmp_path / "again")["tie_word_embeddings"]


def test_max_memory_offloads_to_files_that_go_with_the_model(int4, tmp_path):
    model = wb.load(int4, device_map="auto", max_memory={"cpu": "130KB"}, offload_folder=tmp_path)
    assert "disk" in model.hf_device_map.values()
    assert torch.equal(logits(model), logits(stock(int4)))
    assert any(path.is_file() for path in tmp_path.rglob("*"))
    del model
    gc.collect()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("options", [{"dtype": torch.float32}, {"dtype": "float32"}, {"torch_dtype": "float32"}])
def test_another_dtype(int4, options, tmp_path):
    model = wb.load(int4, **options)
    assert torch.equal(logits(model), logits(stock(int4, dtype=torch.float32)))
    wb.save(model, tmp_path / "wide")
    assert torch.equal(logits(stock(tmp_path / "wide")), logits(model))


def test_settings_of_the_config_are_applied(plain):
    model = wb.load(plain, use_cache=False, attn_implementation="eager")
    assert (model.config.use_cache, model.config._attn_implementation) == (False, "eager")


@pytest.mark.parametrize(
    ("options", "message"),
    [({"dtype": "int8"}, "no dtype for a model"), ({"offload_foldr": "x"}, "Did you mean 'offload_folder'")],
)
def test_mistaken_settings_are_named(plain, options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.load(plain, **options)


@pytest.mark.parametrize(("change", "message"), [(None, f"lacks {UP}"), (torch.ones(3, 64), rf"{UP} is \[3, 64\]")])
def test_a_gap_is_refused_and_never_filled_with_noise(change, message, tmp_path):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.load(rewrite(tiny_checkpoint(tmp_path), {UP: change}))


def test_a_config_that_claims_a_tie_which_the_tensors_lack_is_corrected(tmp_path):
    source = rewrite(tiny_checkpoint(tmp_path / "source"), {HEAD: torch.ones(272, 64)})
    model = wb.load(source)
    assert_same(values(model), stored(source))
    model.tie_weights()
    wb.save(model, tmp_path / "again")
    assert_same(stored(tmp_path / "again"), stored(source))
    assert config(tmp_path / "again")["tie_word_embeddings"] is False


def test_a_tie_that_is_stored_twice_is_one_tensor(tmp_path):
    source = tiny_checkpoint(tmp_path)
    model = wb.load(rewrite(source, {HEAD: stored(source)[TABLE]}))
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize("kind", [AutoModel, AutoModelForSequenceClassification])
def test_models_that_generate_nothing_keep_their_class(kind, tmp_path):
    model = kind.from_config(AutoConfig.for_model("llama", **SIZES))
    again = wb.load(wb.save(model, tmp_path / "saved"))
    assert type(again) is type(model)
    assert_same(values(again), values(model))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_runs_alike_and_saves_its_own_weights(own_head, duplicate, tmp_path):
    model = wb.load(own_head)
    twin = duplicate(model)
    assert torch.equal(logits(twin), logits(model))
    model.model.norm.weight.data.zero_()
    twin.save_pretrained(tmp_path / "twin")
    assert_same(stored(tmp_path / "twin"), stored(own_head))


@pytest.mark.parametrize("place", quick_only(PLACES, "memory", "disk", "mapped"))
@pytest.mark.parametrize("kind", ["int4", "own_head"])
def test_a_base_model_becomes_the_checkpoint_and_outlives_it(kind, place, request, tmp_path):
    source = request.getfixturevalue(kind)
    model = placed(tiny_model(dtype=BF16, seed=1), place, tmp_path / "place")
    logits(model)
    devices = {name: tensor.device for name, tensor in model.state_dict().items()}
    files = {path: path.read_bytes() for path in (tmp_path / "place").rglob("*") if path.is_file()}
    folder = shutil.copytree(source, tmp_path / "passing")
    assert wb.decompress(folder, model=model) is model
    shutil.rmtree(folder)

    reference = stock(source)
    assert torch.equal(logits(model), logits(reference))
    assert generated(model) == generated(reference)
    assert {name: tensor.device for name, tensor in model.state_dict().items()} == devices
    assert {path: path.read_bytes() for path in files} == files
    assert model.config.tie_word_embeddings == (kind == "int4")
    model.save_pretrained(tmp_path / "again", save_compressed=True)
    assert_same(stored(tmp_path / "again"), stored(source))
    assert torch.equal(logits(stock(tmp_path / "again")), logits(reference))
    assert (tmp_path / "again" / "tokenizer.json").exists()


def test_an_untied_base_model_takes_the_tie_of_the_checkpoint(int4):
    model = wb.decompress(int4, model=tiny_model(dtype=BF16, seed=1, tie_word_embeddings=False))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.config.tie_word_embeddings


def test_layers_that_share_memory_by_accident_are_separated(int4):
    model = tiny_model(dtype=BF16, seed=1)
    first, second = (block.mlp for block in model.model.layers)
    second.up_proj.weight = first.up_proj.weight
    buffer = torch.zeros(192, 64, dtype=BF16)
    first.gate_proj.weight.data, second.gate_proj.weight.data = buffer[:128], buffer[64:]
    assert torch.equal(logits(wb.decompress(int4, model=model)), logits(stock(int4)))


def test_a_base_model_may_be_empty(int4):
    with init_empty_weights():
        model = AutoModelForCausalLM.from_config(tiny_model().config, dtype=BF16).eval()
    assert torch.equal(logits(wb.decompress(int4, model=model)), logits(stock(int4)))
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_a_second_checkpoint_leaves_nothing_of_the_first(own_head, tmp_path):
    source = tiny_checkpoint(tmp_path / "source", dtype=BF16)
    model = wb.decompress(source, model=wb.load(own_head))
    assert torch.equal(logits(model), logits(stock(source)))
    wb.save(model, tmp_path / "again")
    assert_same(stored(tmp_path / "again"), stored(source))
    assert "quantization_config" not in config(tmp_path / "again")


@pytest.mark.parametrize(
    ("other", "message"), [({"num_hidden_layers": 3}, "lacks model.layers.2"), ({"vocab_size": 300}, "does not fit")]
)
def test_another_architecture_is_refused_before_anything_changes(own_head, other, message):
    model = tiny_model(dtype=BF16, seed=1, **other)
    before = values(model)
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.decompress(own_head, model=model)
    assert_same(values(model), before)
    assert model.lm_head.weight is model.model.embed_tokens.weight
