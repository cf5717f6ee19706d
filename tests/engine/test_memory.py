"""The memory that a run really takes, its forecast, and what happens when there is too little."""

from typing import NamedTuple

import pytest
import torch

import workbench as wb
from tests.engine.tensor_memory import TensorMemory
from tests.models.tiers import slow_except
from tests.runs import STATIC_RECIPE, distance, group, logits, run, stock, weights_of
from tests.tiny import tiny_checkpoint, token_rows
from workbench.engine import layers
from workbench.models.devices import Capacity
from workbench.models.runner import SequentialRunner
from workbench.planning import estimate, layer_plan
from workbench.quality import evaluate as held_out


def rounding(**weights):
    return wb.QuantizationModifier(config_groups=group(weights=weights), ignore=[])


IN_CHUNKS = {
    "groups": rounding(num_bits=4, group_size=32),
    "packed zero points": rounding(num_bits=3, group_size=32, symmetric=False),
    "one scale": rounding(type="float", strategy="tensor"),
    "blocks": rounding(type="float", strategy="block", block_structure=[32, 32]),
    "global scale": wb.QuantizationModifier(scheme="NVFP4A16", ignore=[]),
    "embedding": wb.QuantizationModifier(scheme="W8A16", targets=["Embedding", "Linear"]),
    "pruned": wb.WandaPruningModifier(sparsity=0.5),
    "pruned and rounded": wb.MagnitudePruningModifier(mask_structure="2:4")
    + rounding(type="float", strategy="channel"),
    "gptq in sequence": wb.GPTQModifier(scheme="W4A16", ignore=[], sequential_update=True),
    "sparsegpt": wb.SparseGPTModifier(mask_structure="2:4"),
}


RECIPES = [pytest.param("w4a16", id="gptq"), pytest.param(STATIC_RECIPE, id="static scales", marks=pytest.mark.slow)]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("memory") / "source", intermediate_size=320)


class Peaks(NamedTuple):
    measured: int
    forecast: int


def peaks(source, recipe, output, **keywords):
    """The most bytes that a run's tensors take, and its plan's forecast, which also counts the libraries."""
    keywords = {"dataset": token_rows(2), "evaluate": False, "device": "cpu", **keywords}
    with TensorMemory() as memory:
        run(source, recipe, output, **keywords)
    return Peaks(memory.peak, wb.plan(source, recipe, **keywords).peak_bytes)


@pytest.mark.parametrize(("recipe", "evaluate"), slow_except([("w4a16", False), ("fp8", True)], ("w4a16", False)))
def test_memory_does_not_grow_with_the_number_of_blocks(tmp_path, recipe, evaluate):
    def with_blocks(count):
        source = tiny_checkpoint(tmp_path / f"source-{count}", num_hidden_layers=count)
        return peaks(source, recipe, tmp_path / f"out-{count}", evaluate=evaluate)

    shallow, deep = with_blocks(2), with_blocks(6)
    one_block = 4 * 64 * (3 * 128 + 3 * 64)
    assert one_block < deep.measured < shallow.measured + one_block
    assert deep.forecast == shallow.forecast


def test_the_forecast_grows_with_the_width_as_memory_does(tmp_path):
    def with_width(width):
        source = tiny_checkpoint(tmp_path / f"source-{width}", num_hidden_layers=1, intermediate_size=width)
        return peaks(source, "w4a16", tmp_path / f"out-{width}")

    narrow, wide = with_width(128), with_width(1024)
    growth = wide.measured - narrow.measured
    assert growth > 4 * 1024**2  # A Hessian.
    assert wide.forecast - narrow.forecast == pytest.approx(growth, rel=0.15)


@pytest.mark.slow
def test_the_forecast_counts_the_scores_of_eager_attention(tmp_path):
    fused, eager = (
        tiny_checkpoint(tmp_path / family, family, max_position_embeddings=4096) for family in ("llama", "gpt_oss")
    )
    short, long = (
        peaks(eager, "w4a16", tmp_path / str(length), dataset=token_rows(2, length), max_seq_length=length)
        for length in (256, 1024)
    )
    assert long.forecast - short.forecast == pytest.approx(long.measured - short.measured, rel=0.15)

    data = {"dataset": token_rows(2, 4096), "max_seq_length": 4096, "evaluate": False, "device": "cpu"}
    assert wb.plan(fused, "w4a16", max_memory="900MB", **data).peak_bytes < 700e6
    assert wb.plan(eager, "w4a16", **data).peak_bytes == pytest.approx(1.77e9, rel=0.05)
    with pytest.raises(wb.WorkbenchError, match=r"over max_memory's 900.0 MB.*shorter calibration"):
        run(eager, "w4a16", tmp_path / "out", max_memory="900MB", **data)


@pytest.mark.parametrize("recipe", RECIPES)
def test_activations_that_spill_to_disk_leave_memory_and_give_the_same_bytes(llama, tmp_path, recipe):
    data = {"dataset": token_rows(16, 256), "batch_size": 2, "evaluate": False, "device": "cpu"}
    activations = 16 * 256 * 64 * 4
    limit = wb.plan(llama, recipe, **data).forecast.least_ram + activations
    roomy = peaks(llama, recipe, tmp_path / "roomy", **data)
    tight = peaks(llama, recipe, tmp_path / "tight", max_memory=limit, **data)
    assert tight.forecast <= limit
    assert roomy.measured - tight.measured >= activations / 4
    assert weights_of(tmp_path / "tight") == weights_of(tmp_path / "roomy")


@pytest.mark.parametrize("case", slow_except(IN_CHUNKS, "packed zero points"))
def test_row_chunks_give_what_whole_layers_give(source, tmp_path, monkeypatch, case):
    whole, heights, cut = run(source, IN_CHUNKS[case], tmp_path / "whole"), set(), layers._row_chunks
    for limit in ("_ROUNDED_WEIGHTS", "_SOLVED_WEIGHTS"):
        monkeypatch.setattr(layer_plan, limit, 1)
    monkeypatch.setattr(layers, "_row_chunks", lambda plan, height: heights.add(height) or cut(plan, height))
    sliced = run(source, IN_CHUNKS[case], tmp_path / "sliced")
    assert heights == {128}
    assert list(sliced.layers.error) == pytest.approx(list(whole.layers.error), rel=0.01)
    assert list(sliced.layers.sparsity) == pytest.approx(list(whole.layers.sparsity), abs=0.002)
    if "gpt" in case:  # Products of another size may round differently.
        assert distance(logits(stock(sliced.folder)), logits(stock(whole.folder))) < 0.03
    else:
        assert weights_of(sliced.folder) == weights_of(whole.folder)


def test_a_run_that_cannot_fit_is_refused_at_the_start_with_what_to_change(tmp_path, monkeypatch):
    source = tiny_checkpoint(tmp_path / "source", intermediate_size=4096)
    with pytest.raises(wb.WorkbenchError, match=r"over max_memory's 600.0 MB.*a recipe that needs no data"):
        run(source, "w4a16", tmp_path / "out", max_memory="600MB")
    monkeypatch.setattr(estimate, "capacity", lambda device: Capacity("cpu", "RAM", 200_000_000, 10**9))
    with pytest.raises(wb.WorkbenchError, match=r"of RAM, and can have.*a recipe that needs no data"):
        run(source, "w4a16", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]
    assert wb.verify(run(source, "fp8", tmp_path / "out").folder)


def short_of_memory(monkeypatch, most_samples):
    """From the second block on, as when another program has taken some."""
    call = SequentialRunner.run_on_device

    def limited(self, index, batch):
        hidden = call(self, index, batch)  # The statistics have seen the batch by now.
        if index and batch.samples.ids.shape[1] == 48 and len(batch.samples.ids) > most_samples:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return hidden

    monkeypatch.setattr(SequentialRunner, "run_on_device", limited)


@pytest.mark.parametrize("recipe", RECIPES)
def test_out_of_memory_shrinks_the_batch_and_goes_on(source, tmp_path, monkeypatch, recipe):
    usual = run(source, recipe, tmp_path / "usual")
    short_of_memory(monkeypatch, most_samples=5)
    shrunk = run(source, recipe, tmp_path / "shrunk")
    assert "at most 4 of 16 rows" in repr(shrunk) and set(shrunk.layers.tokens) == {16 * 48}
    assert list(shrunk.layers.error) == pytest.approx(list(usual.layers.error), rel=0.02)


@pytest.mark.slow
def test_out_of_memory_at_one_sample_is_a_message_and_the_run_can_resume(source, out, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(wb.WorkbenchError, match=r"(?s)shorter calibration.*1 of 2"):
        short_of_memory(patch, most_samples=0)
        run(source, "w4a16", out)
    assert "Resumed after 1 of 2" in repr(run(source, "w4a16", out))


@pytest.mark.parametrize("family", slow_except(["llama", "mixtral", "mamba"], "llama"))
def test_quality_is_the_same_with_layers_read_by_turns(tmp_path, monkeypatch, family):
    """Mamba multiplies by a layer's weight itself, and so has to be loaded whole."""
    source = tiny_checkpoint(tmp_path / "source", family)
    folder = run(source, "fp8", tmp_path / "out").folder
    whole = wb.evaluate(folder, source, token_rows(2))
    monkeypatch.setattr(held_out, "_LARGE_BLOCK_BYTES", 0)
    assert wb.evaluate(folder, source, token_rows(2)).kl == pytest.approx(whole.kl, rel=1e-3) != 0


def test_the_forecasts_of_time_and_disk_grow_with_the_number_of_blocks(llama, tmp_path):
    shallow, deep = (
        wb.plan(source, "w4a16", dataset=token_rows())
        for source in (llama, tiny_checkpoint(tmp_path, num_hidden_layers=16))
    )
    assert deep.seconds > shallow.seconds and deep.disk_bytes > deep.output_bytes > shallow.output_bytes


def test_the_forecast_of_time_counts_activations_that_go_through_the_disk(source):
    data = {"read_data": False, "num_calibration_samples": 4096, "evaluate": False, "device": "cpu"}
    roomy = wb.plan(source, "w4a16", **data)
    tight = wb.plan(source, "w4a16", max_memory=roomy.forecast.least_ram, **data)
    written_and_read = 2 * 2 * tight.work.tokens * 64 * 4
    assert tight.seconds - roomy.seconds == pytest.approx(written_and_read / 5e8)
