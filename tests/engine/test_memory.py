"""Slabs of rows, calibration rows that spill, batches that shrink, and runs that are refused for their size."""

import pytest
import torch

import workbench as wb
from tests.runs import STATIC_RECIPE, distance, group, logits, run, stock, weights_of
from tests.tiny import tiny_checkpoint, token_rows
from workbench.engine import layers
from workbench.engine.activations import ActivationCache
from workbench.models.devices import Capacity
from workbench.models.runner import SequentialRunner
from workbench.planning import estimate, layer_plan
from workbench.quality import evaluate as held_out


def rounding(**weights):
    return wb.QuantizationModifier(config_groups=group(weights=weights), ignore=[])


IN_SLABS = {
    "groups": rounding(num_bits=4, group_size=32),
    "packed zero points": rounding(num_bits=3, group_size=32, symmetric=False),
    "one scale": rounding(type="float", strategy="tensor"),
    "blocks": rounding(type="float", strategy="block", block_structure=[32, 32]),
    "global scale": wb.QuantizationModifier(scheme="NVFP4A16", ignore=[]),
    "table": wb.QuantizationModifier(scheme="W8A16", targets=["Embedding", "Linear"]),
    "pruned": wb.WandaPruningModifier(sparsity=0.5),
    "pruned and rounded": wb.MagnitudePruningModifier(mask_structure="2:4")
    + rounding(type="float", strategy="channel"),
    "gptq in sequence": wb.GPTQModifier(scheme="W4A16", ignore=[], sequential_update=True),
    "sparsegpt": wb.SparseGPTModifier(mask_structure="2:4"),
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("memory") / "source", intermediate_size=320)


@pytest.mark.parametrize("case", IN_SLABS)
def test_slabs_give_what_whole_layers_give(source, tmp_path, monkeypatch, case):
    whole, heights, cut = run(source, IN_SLABS[case], tmp_path / "whole"), set(), layers._slabs
    for limit in ("_ROUNDED_WEIGHTS", "_SOLVED_WEIGHTS"):
        monkeypatch.setattr(layer_plan, limit, 1)
    monkeypatch.setattr(layers, "_slabs", lambda plan, height: heights.add(height) or cut(plan, height))
    sliced = run(source, IN_SLABS[case], tmp_path / "sliced")
    assert heights == {128}
    assert list(sliced.layers.error) == pytest.approx(list(whole.layers.error), rel=0.01)
    assert list(sliced.layers.sparsity) == pytest.approx(list(whole.layers.sparsity), abs=0.002)
    if "gpt" in case:  # Products of another size may round differently.
        assert distance(logits(stock(sliced.folder)), logits(stock(whole.folder))) < 0.03
    else:
        assert weights_of(sliced.folder) == weights_of(whole.folder)


@pytest.mark.parametrize("recipe", ["w4a16", STATIC_RECIPE], ids=["gptq", "static scales"])
def test_rows_that_spill_to_disk_give_the_same_bytes(source, tmp_path, monkeypatch, recipe):
    data, held, keep = {"dataset": token_rows(16), "batch_size": 2, "evaluate": False}, [], ActivationCache.put
    monkeypatch.setattr(ActivationCache, "put", lambda self, *more: keep(self, *more) or held.append(len(self._held)))
    roomy = run(source, recipe, tmp_path / "roomy", **data)
    assert max(held) == 8
    held.clear()
    found = wb.plan(source, recipe, **data).forecast
    limit = found.least_ram + 16 * 48 * 64 * 4
    assert wb.plan(source, recipe, max_memory=limit, **data).peak_bytes <= limit
    tight = run(source, recipe, tmp_path / "tight", max_memory=limit, **data)
    assert 0 < max(held) <= 4 and weights_of(tight.folder) == weights_of(roomy.folder)


def test_the_forecast_of_memory_follows_a_block_and_not_their_number(tmp_path):
    shallow, deep, wide = (
        wb.plan(tiny_checkpoint(tmp_path / str(number), **sizes), "w4a16", dataset=token_rows())
        for number, sizes in enumerate([{}, {"num_hidden_layers": 16}, {"intermediate_size": 4096}])
    )
    assert shallow.peak_bytes == deep.peak_bytes < wide.peak_bytes - 4 * 4096**2
    assert deep.seconds > shallow.seconds and deep.disk_bytes > deep.output_bytes > shallow.output_bytes


def test_a_run_that_cannot_fit_is_refused_at_the_start_with_what_to_change(tmp_path, monkeypatch):
    source = tiny_checkpoint(tmp_path / "source", intermediate_size=4096)
    with pytest.raises(wb.WorkbenchError, match=r"over max_memory's 600.0 MB.*a recipe that needs no data"):
        run(source, "w4a16", tmp_path / "out", max_memory="600MB")
    for module in (estimate, estimate):
        monkeypatch.setattr(module, "capacity", lambda device: Capacity("cpu", "RAM", 200_000_000, 10**9))
    with pytest.raises(wb.WorkbenchError, match=r"of RAM, and can have.*a recipe that needs no data"):
        run(source, "w4a16", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]
    assert wb.verify(run(source, "fp8", tmp_path / "out").folder)


def short_of_memory(monkeypatch, most_rows):
    """From the second block on, as when another program has taken some."""
    call = SequentialRunner.run_on_device

    def limited(self, index, batch):
        found = call(self, index, batch)  # The statistics have seen the batch by now.
        if index and batch.ids.shape[1] == 48 and len(batch.ids) > most_rows:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return found

    monkeypatch.setattr(SequentialRunner, "run_on_device", limited)


@pytest.mark.parametrize("recipe", ["w4a16", STATIC_RECIPE], ids=["gptq", "static scales"])
def test_out_of_memory_shrinks_the_batch_and_goes_on(source, tmp_path, monkeypatch, recipe):
    usual = run(source, recipe, tmp_path / "usual")
    short_of_memory(monkeypatch, most_rows=5)
    shrunk = run(source, recipe, tmp_path / "shrunk")
    assert "at most 4 of 16 rows" in repr(shrunk) and set(shrunk.layers.tokens) == {16 * 48}
    assert list(shrunk.layers.error) == pytest.approx(list(usual.layers.error), rel=0.02)


def test_out_of_memory_at_one_row_is_a_message_and_the_run_can_resume(source, out, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(wb.WorkbenchError, match=r"(?s)shorter calibration.*1 of 2"):
        short_of_memory(patch, most_rows=0)
        run(source, "w4a16", out)
    assert "Resumed after 1 of 2" in repr(run(source, "w4a16", out))


@pytest.mark.parametrize("family", ["llama", "mixtral", "mamba"])
def test_quality_is_the_same_with_layers_read_by_turns(tmp_path, monkeypatch, family):
    """Mamba multiplies by a layer's weight itself, and so has to be loaded whole."""
    source = tiny_checkpoint(tmp_path / "source", family)
    folder = run(source, "fp8", tmp_path / "out").folder
    whole = wb.evaluate(folder, source, token_rows(2))
    monkeypatch.setattr(held_out, "_LARGE_BLOCK_BYTES", 0)
    assert wb.evaluate(folder, source, token_rows(2)).kl == pytest.approx(whole.kl, rel=1e-3) != 0


def test_eager_attention_counts_against_max_memory(tmp_path):
    """Such a run peaks at 1.77 GB."""
    data = {"dataset": token_rows(2, 4096), "max_seq_length": 4096, "evaluate": False, "device": "cpu"}
    fused, eager = (tiny_checkpoint(tmp_path / x, x, max_position_embeddings=4096) for x in ("llama", "gpt_oss"))
    assert wb.plan(fused, "w4a16", max_memory="900MB", **data).peak_bytes < 700e6
    assert wb.plan(eager, "w4a16", **data).peak_bytes == pytest.approx(1.77e9, rel=0.05)
    with pytest.raises(wb.WorkbenchError, match=r"over max_memory's 900.0 MB.*shorter calibration rows"):
        run(eager, "w4a16", tmp_path / "out", max_memory="900MB", **data)


def test_the_forecast_of_time_counts_activations_that_go_through_the_disk(source):
    data = {"read_data": False, "num_calibration_samples": 4096, "evaluate": False, "device": "cpu"}
    roomy = wb.plan(source, "w4a16", **data)
    tight = wb.plan(source, "w4a16", max_memory=roomy.forecast.least_ram, **data)
    written_and_read = 2 * 2 * tight.work.tokens * 64 * 4
    assert tight.seconds - roomy.seconds == pytest.approx(written_and_read / 5e8)
