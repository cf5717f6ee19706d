import os
import random
import warnings

import pytest
import torch
from transformers import AutoModelForCausalLM

import workbench as wb
from tests.formats.samples import (
    DOWN_PROJ,
    FORMATS,
    Q_PROJ,
    TABLE,
    assert_same,
    config_of,
    files_of,
    linears,
    plain,
    pruned,
    quantized,
    quick_only,
    read_shard,
    shards_of,
    stored,
    twins,
    with_bitmasks,
)
from tests.tiny import tiny_model
from workbench.engine.saving import repack


@pytest.fixture(autouse=True)
def no_needless_warning():
    warnings.simplefilter("error", wb.WorkbenchWarning)
    warnings.filterwarnings("ignore", "This checkpoint also quantizes activations")


@pytest.fixture
def repacked(tmp_path):
    return lambda sample, **options: repack(sample.save(tmp_path / "in"), tmp_path / "out", **options)


def dense(folder):
    return stored(wb.decompress(folder, folder.with_name("dense")))


def layers_with(part, folder):
    return sorted(name.removesuffix(f".{part}") for name in stored(folder) if name.endswith(f".{part}"))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", quick_only([None, *FORMATS], None, "int3-asymmetric", "fp8-static", "nvfp4"))
def test_every_format_survives_any_chain_of_saves(tmp_path, name, seed):
    warnings.filterwarnings("ignore", ".*shard of its own|Bitmasks cannot hold|No layer has")
    rng = random.Random(f"{name}{seed}")
    options = {"dtype": rng.choice([torch.bfloat16, torch.float16, torch.float32]), "tied": rng.random() < 0.5}
    sample = pruned(rng.choice(["2:4", 0.6]), **options)
    sample = quantized(name, sample, packed=bool(seed)) if name else sample
    folder = sample.save(tmp_path / "in", rng.randint(1, 4))
    for step in range(2):
        limit, safe = int(2 ** rng.uniform(14, 19)), rng.random() < 0.7
        sparse_format = rng.choice([None, "bitmask"])
        options = {"max_shard_size": limit, "safe_serialization": safe, "sparse_format": sparse_format}
        folder = repack(folder, tmp_path / str(step), **options)
        assert all(path.stat().st_size <= limit or len(read_shard(path)) == 1 for path in shards_of(folder))
        assert wb.verify(folder).problems == []
    assert_same(dense(folder), sample.effective)


@pytest.mark.parametrize("name", FORMATS)
def test_weights_beside_their_scales_are_packed_as_compressed_tensors_packs_them(repacked, name):
    expected, unpacked = twins(name)
    output = repacked(unpacked)
    assert_same(stored(output), expected.tensors)
    assert config_of(output) == expected.config


def test_weights_that_left_their_grid_are_named(repacked):
    sample = quantized("int4", packed=False)
    sample.tensors[f"{DOWN_PROJ}.weight"] = sample.tensors[f"{DOWN_PROJ}.weight"] + 0.004
    with pytest.warns(wb.WorkbenchWarning, match=f"The weights of {DOWN_PROJ} did not lie on"):
        repacked(sample)


def test_reordered_groups_are_saved_dense_with_a_warning(repacked):
    sample = quantized("int4", packed=False)
    sample.tensors[f"{Q_PROJ}.weight_g_idx"] = torch.arange(64, dtype=torch.int32) // 32
    with pytest.warns(wb.WorkbenchWarning, match=f"saved dense, because {Q_PROJ} use reordered groups"):
        assert_same(stored(repacked(sample)), sample.effective)


def test_a_dense_save_of_weight_only_quantization_is_a_plain_checkpoint(repacked):
    sample = quantized("int4")
    output = repacked(sample, save_compressed=False)
    assert_same(stored(output), sample.effective)
    assert config_of(output) == plain().config


@pytest.mark.parametrize("name", ["fp8-static", "w8a8"])
def test_a_dense_save_still_rounds_activations_in_transformers(repacked, tmp_path, name):
    output, ids = repacked(quantized(name), save_compressed=False), torch.arange(20)[None]
    assert stored(output)[f"{Q_PROJ}.weight"].dtype == torch.bfloat16
    logits = [AutoModelForCausalLM.from_pretrained(folder)(ids).logits for folder in (tmp_path / "in", output)]
    assert torch.equal(*logits)
    assert wb.verify(output).problems == []


@pytest.mark.parametrize("limit", ["5GB", "60kB"])
def test_transformers_loads_our_pickles(repacked, limit):
    sample = plain(tied=True)
    output = repacked(sample, safe_serialization=False, max_shard_size=limit)
    assert {path.suffix for path in shards_of(output)} == {".bin"}
    model = AutoModelForCausalLM.from_pretrained(output)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same(dict(model.named_parameters()), sample.tensors)


def test_a_pickle_that_lists_a_tie_twice_is_stored_once(tmp_path):
    model = tiny_model()
    model.config.save_pretrained(tmp_path / "in")
    torch.save(model.state_dict(), tmp_path / "in" / "pytorch_model.bin")
    assert_same(stored(repack(tmp_path / "in", tmp_path / "out")), dict(model.named_parameters()))


def test_a_head_that_differs_from_its_table_is_kept_whatever_the_config_says(repacked):
    sample = plain()
    sample.config["tie_word_embeddings"] = True
    assert_same(stored(repacked(sample)), sample.tensors)


@pytest.mark.parametrize("name", [None, "fp8-dynamic", "w8a8"])
@pytest.mark.parametrize(("structure", "layout"), [("2:4", "sparse-24-bitmask"), (0.6, "sparse-bitmask")])
def test_only_sparse_layers_get_bitmasks(repacked, tmp_path, structure, layout, name):
    sparse = [key for key in linears(plain()) if key != Q_PROJ]
    sample = pruned(structure, [*sparse, TABLE])
    sample = quantized(name, sample) if name else sample
    output = repacked(sample, sparse_format="bitmask")
    sparsity = config_of(output)["quantization_config"]["sparsity_config"]
    assert sparsity["format"] == layout
    assert layers_with("bitmask", output) == sorted(sparsity["targets"]) == sparse
    assert stored(output)[f"{DOWN_PROJ}.compressed"].dtype == sample.tensors[f"{DOWN_PROJ}.weight"].dtype
    assert shards_of(output)[0].stat().st_size < shards_of(tmp_path / "in")[0].stat().st_size
    assert_same(dense(output), sample.effective)


def test_one_layer_without_the_pattern_makes_all_bitmasks_unstructured(repacked):
    sample = pruned("2:4", [Q_PROJ])
    sample.tensors[f"{DOWN_PROJ}.weight"][:32] = 0
    output = repacked(sample, sparse_format="bitmask")
    assert layers_with("row_offsets", output) == [Q_PROJ, DOWN_PROJ]
    assert_same(dense(output), sample.effective)


@pytest.mark.parametrize(("name", "message"), [("w8a8", "none got a bitmask"), ("int4", "cannot hold packed weights")])
def test_a_bitmask_that_cannot_be_given_is_a_warning(repacked, name, message):
    sample = quantized(name, pruned("2:4") if name == "int4" else plain())
    with pytest.warns(wb.WorkbenchWarning, match=message):
        output = repacked(sample, sparse_format="bitmask")
    assert_same(stored(output), sample.tensors)
    assert config_of(output) == sample.config


@pytest.mark.parametrize("name", [None, "fp8-dynamic"])
def test_bitmasks_become_ordinary_zeros_by_default(repacked, name):
    def build():
        return quantized(name, pruned("2:4")) if name else pruned("2:4")

    output = repacked(with_bitmasks(build(), "sparse-24-bitmask"))
    assert_same(stored(output), build().tensors)
    assert config_of(output) == build().config


def test_unchanged_shards_are_linked_and_side_files_are_copied(tmp_path):
    source = quantized("int4").save(tmp_path / "in")
    (source / "additional_chat_templates").mkdir()
    for name in ("tokenizer.json", "LICENSE", "additional_chat_templates/tools.jinja", "optimizer.pt"):
        (source / name).write_text(name)
    with pytest.warns(wb.WorkbenchWarning, match=r"left behind.*optimizer\.pt"):
        output = repack(source, tmp_path / "out")
    assert (output / "model.safetensors").samefile(source / "model.safetensors")
    assert not (output / "tokenizer.json").samefile(source / "tokenizer.json")
    assert files_of(output).keys() == files_of(source).keys() - {"optimizer.pt"} | {".workbench-files.json"}


def test_shards_are_copied_where_they_cannot_be_linked(repacked, monkeypatch):
    def refuse(*_):
        raise OSError("Invalid cross-device link")

    monkeypatch.setattr(os, "link", refuse)
    assert_same(stored(repacked(plain())), plain().tensors)


def test_a_wrong_total_size_is_put_right(tmp_path):
    source = plain().save(tmp_path / "in", shards=2)
    index = source / "model.safetensors.index.json"
    index.write_text(index.read_text().replace('"total_size": ', '"total_size": 9'))
    assert not wb.verify(source)
    assert wb.verify(repack(source, tmp_path / "out", max_shard_size="150kB"))


@pytest.mark.parametrize("limit", ["5GB", "60kB"], ids=["linked", "written"])
def test_a_weight_that_is_not_finite_is_refused_by_name(repacked, tmp_path, limit):
    sample = plain()
    sample.tensors[f"{DOWN_PROJ}.weight"][3, 3] = torch.nan
    with pytest.raises(wb.WorkbenchError, match=rf"{DOWN_PROJ}\.weight holds NaN"):
        repacked(sample, max_shard_size=limit)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


@pytest.mark.parametrize("save_compressed", [True, False])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_does_not_vanish_in_rounding(repacked, value, save_compressed):
    sample = quantized("int4", packed=False)
    sample.tensors[f"{DOWN_PROJ}.weight"][3, 3] = value
    with pytest.raises(wb.WorkbenchError, match=rf"{DOWN_PROJ}\.weight holds"):
        repacked(sample, save_compressed=save_compressed)


@pytest.mark.parametrize("options", [{}, {"save_compressed": False}, {"sparse_format": "bitmask"}])
def test_extra_heads_are_carried(repacked, options):
    sample, head = pruned("2:4"), torch.randn(3, 64)
    sample.tensors["medusa.0.weight"] = head
    assert torch.equal(stored(repacked(sample, **options))["medusa.0.weight"], head)


def test_a_source_that_lacks_scales_is_refused_under_its_own_name(repacked, tmp_path):
    sample = quantized("fp8-static")
    del sample.tensors[f"{Q_PROJ}.input_scale"]
    with pytest.raises(wb.WorkbenchError, match=f"(?s){tmp_path / 'in'} did not pass.*{Q_PROJ}.input_scale"):
        repacked(sample)


def test_a_table_larger_than_a_shard_is_a_warning(repacked):
    with pytest.warns(wb.WorkbenchWarning, match=f"shard of its own: .*{TABLE}"):
        repacked(plain(), max_shard_size="20KiB")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sparse_format": "csr"}, "'csr' is unknown"),
        ({"sparse_format": "bitmask", "save_compressed": False}, "Drop one"),
        ({"max_shard_size": "big"}, "not a size"),
    ],
)
def test_bad_options_are_refused(repacked, options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        repacked(plain(), **options)
