import shutil

import psutil
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import LlamaForCausalLM

import workbench as wb
from tests.formats.samples import quick_only
from tests.models.formats import quantized_checkpoint, two_of_four
from tests.models.graphs import offloaded
from tests.models.loaded import (
    HEAD,
    PLACES,
    TABLE,
    assert_same,
    assert_sharded,
    config,
    logits,
    placed,
    rewrite,
    shards,
    stock,
    stored,
    values,
)
from tests.tiny import tiny_checkpoint, tiny_model

BF16 = torch.bfloat16
EXTRA = {"value_head.weight": torch.arange(64.0).view(1, 64), "value_head.bias": torch.ones(1)}


@pytest.mark.parametrize("is_safe", [True, False])
@pytest.mark.parametrize("place", quick_only(PLACES, "memory", "disk", "mapped"))
def test_a_tied_model_in_any_place(place, is_safe, tmp_path):
    model = placed(tiny_model(), place, tmp_path / "place")
    expected = logits(model)
    folder = wb.save(model, tmp_path / "saved", "80KB", safe_serialization=is_safe)
    assert_sharded(folder, 80_000)
    assert {path.suffix for path in shards(folder)} == {".safetensors" if is_safe else ".bin"}
    assert_same(stored(folder), {name: tensor for name, tensor in values(tiny_model()).items() if name != HEAD})
    for again in (stock(folder), wb.load(folder)):
        assert again.lm_head.weight is again.model.embed_tokens.weight
        assert torch.equal(logits(again), expected)
    assert torch.equal(logits(model), expected)


def test_a_tensor_over_the_limit_gets_its_own_shard_and_a_notice(tmp_path):
    with pytest.warns(wb.WorkbenchWarning, match=f"shard of its own: {TABLE}") as caught:
        folder = wb.save(tiny_model(), tmp_path / "saved", "48KiB")
    assert_sharded(folder, 48 << 10)
    assert [warning.filename for warning in caught] == [__file__]


class Allocations(TorchDispatchMode):
    """The size of each new storage that an operation returns."""

    def __init__(self):
        super().__init__()
        self.sizes = [0]

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        def storages(tree):
            found = [leaf.untyped_storage() for leaf in tree_leaves(tree) if torch.is_tensor(leaf) and not leaf.is_meta]
            return {storage.data_ptr(): storage.nbytes() for storage in found}

        result, before = operation(*args, **(kwargs or {})), storages((args, kwargs))
        self.sizes += [size for address, size in storages(result).items() if address not in before]
        return result


@pytest.mark.parametrize("how", quick_only(["none", "cpu", "disk", "map"], "disk"))
def test_no_state_dict_is_gathered_and_no_slice_is_over_32_mb(how, tmp_path, monkeypatch):
    weight = torch.arange(3000.0 * 3000).view(3000, 3000).t()  # Transposed, so that writing it takes copies.
    net = nn.Sequential(nn.Linear(3000, 3000, bias=False, device="meta"))
    net[0].weight = nn.Parameter(weight)
    net = offloaded(net, how, tmp_path / "offload")
    monkeypatch.setattr(nn.Module, "state_dict", lambda *_, **__: pytest.fail("a state dict was gathered"))
    with Allocations() as allocations:
        folder = wb.save(net, tmp_path / "saved")
    assert 0 < max(allocations.sizes) <= 32e6 < weight.nbytes
    assert torch.equal(stored(folder)["0.weight"], weight)


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux counts the bytes that a process reads")
@pytest.mark.parametrize("skip", [True, False])
def test_weights_are_read_once_and_the_output_once_for_its_hash(skip, tmp_path):
    net = offloaded(nn.Sequential(nn.Linear(2000, 2000)), "disk", tmp_path / "offload")
    wb.save(nn.Linear(1, 1), tmp_path / "imports")
    before = psutil.Process().io_counters().read_chars
    wb.save(net, tmp_path / "saved", skip_compression_stats=skip)
    assert psutil.Process().io_counters().read_chars - before == pytest.approx(2 * 16e6, rel=0.05)


@pytest.mark.parametrize("place", PLACES[:5])
def test_a_head_that_has_left_its_table_is_saved_untied(place, tmp_path):
    model = tiny_model()
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().clone())
    model.lm_head.weight.data[-1, -1] += 1
    expected = logits(model)
    folder = wb.save(placed(model, place, tmp_path / "place"), tmp_path / "saved")
    assert config(folder)["tie_word_embeddings"] is False
    assert torch.equal(logits(stock(folder)), expected)
    assert model.config.tie_word_embeddings


@pytest.mark.parametrize("place", PLACES[:5])
def test_a_shared_head_that_the_config_unties_is_stored_by_itself(place, tmp_path):
    model = tiny_model()
    model.config.tie_word_embeddings = False
    again = stock(wb.save(placed(model, place, tmp_path / "place"), tmp_path / "saved"))
    assert again.lm_head.weight.data_ptr() != again.model.embed_tokens.weight.data_ptr()
    assert_same(values(again), values(tiny_model()))


def test_sharing_that_no_config_can_state_is_stored_under_each_name(tmp_path):
    model = tiny_model()
    first, second = (block.mlp for block in model.model.layers)
    second.down_proj.weight = first.down_proj.weight
    first.gate_proj.weight.data, first.up_proj.weight.data = torch.randn(128, 128).chunk(2, dim=1)
    assert_same(values(stock(wb.save(model, tmp_path / "saved"))), values(model))


@pytest.mark.parametrize("scheme", ["int4-asymmetric", "w8a8-static", "int4-kv-cache"])
def test_save_compressed_false_writes_dense_weights_that_run_alike(scheme, tmp_path):
    model = wb.load(quantized_checkpoint(tmp_path / "source", scheme))
    folder = wb.save(model, tmp_path / "dense", save_compressed=False)
    weights = {name: tensor for name, tensor in stored(folder).items() if ".weight" in name}
    assert_same(weights, {name: tensor for name, tensor in values(model).items() if name != HEAD})
    assert ("quantization_config" in config(folder)) == (scheme != "int4-asymmetric")
    for again in (stock(folder), wb.load(folder)):
        assert torch.equal(logits(again), logits(model))


def test_a_compressed_model_as_pickles(tmp_path):
    source = quantized_checkpoint(tmp_path / "source", "fp8")
    folder = wb.save(wb.load(source), tmp_path / "saved", safe_serialization=False)
    assert [path.name for path in shards(folder)] == ["pytorch_model.bin"]
    assert_same(stored(folder), stored(source))
    assert torch.equal(logits(wb.load(folder)), logits(stock(source)))


@pytest.mark.parametrize("scheme", [None, "fp8", "w8a8-dynamic"])
def test_bitmasks_go_to_the_sparse_layers_and_come_back(scheme, tmp_path):
    model = two_of_four(tiny_model(dtype=BF16))
    model.model.layers[1].mlp.up_proj.weight.data.normal_(std=0.08)
    if scheme:
        model = wb.load(quantized_checkpoint(tmp_path / "source", scheme, model))
    folder = wb.save(model, tmp_path / "sparse", sparse_format="bitmask")
    masked = [name for name in stored(folder) if name.endswith(".bitmask")]
    assert len(masked) == 13
    assert "model.layers.1.mlp.up_proj.weight" in stored(folder)
    assert config(folder)["quantization_config"]["sparsity_config"]["format"] == "sparse-24-bitmask"
    again = wb.load(folder)
    assert torch.equal(logits(again), logits(model))
    assert torch.equal(logits(stock(wb.save(again, tmp_path / "ordinary"))), logits(model))


def test_weights_that_left_their_grid_are_rounded_with_a_warning(tmp_path):
    model = wb.load(quantized_checkpoint(tmp_path / "source"))
    model.model.layers[0].mlp.up_proj.weight.data += 0.004
    with pytest.warns(wb.WorkbenchWarning, match=r"layers\.0\.mlp\.up_proj did not lie on their quantization grid"):
        wb.save(model, tmp_path / "saved")


@pytest.mark.parametrize("load", [wb.load, LlamaForCausalLM.from_pretrained])
@pytest.mark.parametrize("make", [tiny_checkpoint, quantized_checkpoint])
def test_extra_heads_and_side_files_are_carried_over(make, load, tmp_path):
    source = rewrite(make(tmp_path / "source"), EXTRA)
    (source / "LICENSE").write_text("Be kind.")
    model = load(source)
    model.generation_config.max_new_tokens = 7
    folder = wb.save(model, tmp_path / "saved")
    assert_same(stored(folder), stored(source))
    assert {path.name for path in folder.glob("[!.]*")} == {path.name for path in source.iterdir()}
    assert wb.load(folder).generation_config.max_new_tokens == 7


def test_extra_heads_outlive_the_source(tmp_path):
    source = rewrite(tiny_checkpoint(tmp_path / "source"), EXTRA)
    model, expected = wb.load(source), stored(source)
    shutil.rmtree(source)
    assert_same(stored(wb.save(model, tmp_path / "saved")), expected)


def test_a_non_finite_weight_is_named_and_the_earlier_save_stays(tmp_path):
    model = tiny_model()
    before = stored(wb.save(model, tmp_path / "saved"))
    model.model.layers[1].mlp.down_proj.weight.data[3, 3] = float("nan")
    with pytest.raises(wb.WorkbenchError, match=r"model\.layers\.1\.mlp\.down_proj"):
        wb.save(model, tmp_path / "saved", overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["saved"]
    assert_same(stored(tmp_path / "saved"), before)


def test_a_non_finite_weight_does_not_vanish_in_packing(tmp_path):
    model = wb.load(quantized_checkpoint(tmp_path / "source"))
    model.model.layers[1].mlp.down_proj.weight.data[3, 3] = float("nan")
    with pytest.raises(wb.WorkbenchError, match=r"model\.layers\.1\.mlp\.down_proj"):
        wb.save(model, tmp_path / "saved")


def test_a_save_that_fails_verification_never_appears(tmp_path):
    model = wb.load(quantized_checkpoint(tmp_path / "source", "w8a8-static"))
    del model._workbench_compression.scales["model.layers.0.mlp.up_proj.input_scale"]
    with pytest.raises(wb.WorkbenchError, match="did not pass verification"):
        wb.save(model, tmp_path / "saved")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_replacing_needs_overwrite_and_leaves_no_stale_shard(tmp_path):
    model = tiny_model()
    folder = wb.save(model, tmp_path / "saved", "80KB")
    with pytest.raises(wb.WorkbenchError, match="overwrite=True"):
        wb.save(model, folder)
    wb.save(model, folder, overwrite=True)
    assert [path.name for path in folder.glob("model*")] == ["model.safetensors"]


@pytest.mark.parametrize("load", [wb.load, stock])
def test_the_source_is_never_replaced(load, tmp_path):
    with pytest.raises(wb.WorkbenchError, match="holds the source model"):
        wb.save(load(tiny_checkpoint(tmp_path / "source")), tmp_path / "source", overwrite=True)


def test_a_source_that_was_named_by_a_relative_path_is_known_elsewhere(tmp_path, monkeypatch):
    source = tiny_checkpoint(tmp_path / "here" / "source")
    monkeypatch.chdir(source.parent)
    model = wb.load("source")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(wb.WorkbenchError, match="holds the source model"):
        wb.save(model, source, overwrite=True)


def test_a_model_that_no_longer_fits_its_config_is_saved_with_a_warning(tmp_path):
    model = tiny_model()
    del model.model.layers[1]
    with pytest.warns(wb.WorkbenchWarning, match=r"Only wb\.load_state .* lacks model\.layers\.1"):
        folder = wb.save(model, tmp_path / "saved")
    assert stored(folder).keys() == model.state_dict().keys() - {HEAD}


def test_quantized_layers_that_were_wrapped_are_refused(tmp_path):
    model = wb.load(quantized_checkpoint(tmp_path / "source"))
    mlp = model.model.layers[0].mlp
    mlp.up_proj = nn.Sequential(mlp.up_proj)
    with pytest.raises(wb.WorkbenchError, match=r"up_proj are no longer in the model .* merge them first"):
        wb.save(model, tmp_path / "saved")


class WithExtraState(nn.Module):
    def get_extra_state(self):
        return {"step": 3}


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("owner/name", {}, "Expected a loaded model, not str"),
        (nn.Linear(2, 2, device="meta"), {}, "weight is on the meta device"),
        (nn.Sequential(WithExtraState()), {}, "0 has extra state"),
        (nn.Linear(2, 2), {"max_shard_size": "large"}, "max_shard_size"),
        (nn.Linear(2, 2), {"sparse_format": "csr"}, "'csr' is unknown"),
    ],
)
def test_mistakes_are_named_and_write_nothing(model, options, message, tmp_path):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.save(model, tmp_path / "new" / "saved", **options)
    assert not list(tmp_path.iterdir())
