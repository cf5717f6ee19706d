"""A run takes what it can from earlier ones, and its files are the same as if it had not."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file

import workbench as wb
from tests.runs import STATIC_RECIPE, group, in_block, run, stock, stop, weights_of
from tests.tiny import tiny_checkpoint, token_rows
from workbench import cli
from workbench.engine.activations import ActivationStream
from workbench.engine.events import LayerPortrait
from workbench.engine.layers import LayerCompressor
from workbench.planning import layer_plan
from workbench.quality.evaluate import HeldOut
from workbench.storage.disk_cache import DiskCache

INT4, INT3 = ({"num_bits": bits, "strategy": "group", "group_size": 32} for bits in (4, 3))
ODD_ONE = "model.layers.1.mlp.down_proj"


def gptq(weights=INT4, **settings):
    return wb.GPTQModifier(config_groups=group(weights=weights), **{"ignore": ["lm_head"], **settings})


ONE_CHANGED = wb.GPTQModifier(
    config_groups={**group(weights=INT4), "odd": {"targets": [ODD_ONE], "weights": INT4 | {"num_bits": 8}}},
    ignore=["lm_head"],
)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("deep"), num_hidden_layers=3)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("WORKBENCH_CACHE_SIZE")
    return tmp_path / "cache/tensors"


@pytest.fixture
def work(monkeypatch):
    """The blocks that the samples go through, and the layers that are solved."""
    done, through, solve = {"passes": [], "solved": []}, ActivationStream.through, LayerCompressor._solve

    def counted_pass(stream, index, *more, **keywords):
        done["passes"].append(index)
        return through(stream, index, *more, **keywords)

    def counted_solve(compressor, batch, seen):
        done["solved"] += [plan.layer.name for siblings in batch for plan in siblings]
        return solve(compressor, batch, seen)

    monkeypatch.setattr(ActivationStream, "through", counted_pass)
    monkeypatch.setattr(LayerCompressor, "_solve", counted_solve)
    return done


@pytest.fixture
def again(tmp_path, work):
    """Runs a recipe without the cache and with it, holds the two equal, and returns the work of the second."""

    def again(source, recipe, **keywords):
        plain = run(source, recipe, tmp_path / "plain", cache=False, overwrite=True, **keywords)
        for done in work.values():
            done.clear()
        cached = run(source, recipe, tmp_path / "cached", overwrite=True, **keywords)
        assert weights_of(cached.folder) == weights_of(plain.folder)
        assert cached.layers.equals(plain.layers) and cached.quality == plain.quality
        return work

    return again


def test_another_recipe_needs_no_pass_and_a_changed_layer_is_the_only_one_solved(deep, out, again):
    run(deep, gptq(), out)
    done = again(deep, gptq(INT3))
    assert not done["passes"] and len(done["solved"]) == 21
    assert again(deep, ONE_CHANGED) == {"passes": [], "solved": [ODD_ONE]}
    assert again(deep, gptq(ignore=["lm_head", "model.layers.0"])) == {"passes": [], "solved": []}


@pytest.mark.parametrize(
    ("first", "second", "passes"),
    [
        (gptq(), gptq(dampening_frac=0.3), []),
        (gptq(), gptq(actorder=None), []),
        (gptq(), gptq(INT4 | {"actorder": None}), []),
        (gptq(), gptq(INT4 | {"symmetric": False}), []),
        (gptq(), gptq(observer="minmax"), []),
        (gptq(), gptq(signed_scales=False), []),
        (gptq(), "mlx_4bit", [0, 1, 2]),
        ("mlx_4bit", "mlx_3bit", []),
        ("q4_k_m", "q4_k_m", []),
        (gptq(), "sparse-2of4", [0, 1, 2]),
        ("sparse-2of4", "sparse-50", []),
        (wb.WandaPruningModifier(sparsity=0.3), wb.WandaPruningModifier(sparsity=0.6), []),
        ("sparse-2of4", "sparse-2of4-w4a16", []),
        ("w8a8", wb.SmoothQuantModifier(smoothing_strength=0.3) + gptq(), []),
        ("w8a8", "w4a16-awq", [0, 1, 2]),
        ("nvfp4", "nvfp4", []),
        (STATIC_RECIPE, STATIC_RECIPE, [0, 0, 1, 1, 2]),
        (gptq(), wb.SpinQuantModifier() + gptq(), [0, 1, 2]),
        (gptq(), gptq(sequential_update=True), [0, 0, 1, 1, 2]),
        (gptq(ignore=["lm_head", ODD_ONE]), gptq(), [0, 1]),
    ],
)
def test_what_one_recipe_leaves_never_changes_another(deep, out, again, first, second, passes):
    run(deep, first, out)
    assert again(deep, second)["passes"][: len(passes) or None] == passes


def test_experts_keep_their_routed_tokens(mixtral, out, again):
    run(mixtral, gptq(), out, save_compressed=False)
    assert again(mixtral, gptq(), save_compressed=False) == {"passes": [], "solved": []}
    assert not again(mixtral, gptq(INT3), save_compressed=False)["passes"]


def test_a_layer_that_comes_in_chunks_of_rows_is_kept_whole(tmp_path, out, again, monkeypatch):
    monkeypatch.setattr(layer_plan, "_SOLVED_WEIGHTS", 128 * 64)
    wide = tiny_checkpoint(tmp_path / "wide", intermediate_size=384)
    run(wide, gptq(), out)
    assert again(wide, gptq()) == {"passes": [], "solved": []}


@pytest.mark.parametrize("effort", ["best", "max"])
def test_the_higher_efforts_skip_the_backward_pass(deep, tmp_path, again, effort):
    run(deep, gptq(), tmp_path / "first", effort=effort)
    events = []
    again(deep, gptq(INT3), effort=effort)
    run(deep, gptq(), tmp_path / "last", effort=effort, on_event=events.append)
    assert all(getattr(event, "phase", "") != "weigh" for event in events)


def test_the_original_is_measured_once(deep, out, again, monkeypatch):
    keywords = {"dataset": token_rows(24), "evaluate": True, "evaluation_tokens": 200}
    run(deep, gptq(), out, **keywords)
    blocks, through = [], HeldOut.through_next_block
    monkeypatch.setattr(HeldOut, "through_next_block", lambda x: blocks.append(x.next_block) or through(x))
    again(deep, gptq(INT3), **keywords)
    assert blocks == [0, 1, 2] * 3


@pytest.mark.parametrize("keywords", [{"dataset": token_rows(16, seed=1)}, {"batch_size": 3}])
def test_other_rows_are_calibrated_on(deep, out, again, keywords):
    run(deep, gptq(), out)
    assert again(deep, gptq(), **keywords)["passes"] == [0, 1, 2]


def test_changed_weights_are_never_taken_for_the_old_ones(deep, tmp_path, out, again):
    source = shutil.copytree(deep, tmp_path / "source")
    run(source, gptq(), out)
    file = source / "model.safetensors"
    status, weights = file.stat(), load_file(file)
    weights["model.layers.0.input_layernorm.weight"][-1] += 1
    save_file(weights, file, {"format": "pt"})
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert again(source, gptq())["passes"] == [0, 1, 2]


def test_a_loaded_model_is_known_by_its_values(deep, tmp_path, work):
    def passes(model, name):
        work["passes"].clear()
        run(model, gptq(), tmp_path / name)
        return len(work["passes"])

    changed = stock(deep)
    changed.model.layers[2].mlp.up_proj.weight.data[-1, -1] += 1
    assert [passes(stock(deep), "first"), passes(stock(deep), "same"), passes(changed, "changed")] == [3, 0, 3]


@pytest.mark.parametrize("kind", ["statistics", "layers", "wiring"])
@pytest.mark.parametrize("damage", ["flipped", "cut short", "swapped"])
def test_damaged_entries_are_computed_again(deep, out, folder, again, kind, damage):
    run(deep, gptq(), out)
    files = sorted(folder.glob(f"{kind}-*"))
    contents = [file.read_bytes() for file in files]
    for file, content, other in zip(files, contents, contents[1:] + contents[:1], strict=True):
        middle = len(content) // 2
        flipped = content[:middle] + bytes(x ^ 1 for x in content[middle : middle + 80]) + content[middle + 80 :]
        file.write_bytes({"flipped": flipped, "cut short": content[:middle], "swapped": other}[damage])
    assert len(again(deep, gptq() if kind == "layers" else gptq(INT3))["solved"]) == 21


def test_a_cache_that_is_cleared_during_a_run_costs_only_time(deep, tmp_path, out):
    run(deep, gptq(), out)
    clear = lambda event: in_block(0)(event) and wb.cache().clear()  # noqa: E731
    cleared, plain = (
        run(deep, gptq(INT3), tmp_path / "a", on_event=clear),
        run(deep, gptq(INT3), tmp_path / "b", cache=False),
    )
    assert weights_of(cleared.folder) == weights_of(plain.folder)


def test_a_stopped_run_leaves_what_it_finished_and_resumes_through_the_cache(deep, tmp_path, folder, again):
    stop(in_block(1), deep, gptq(), tmp_path / "stopped")
    assert not list(folder.glob("*.partial"))
    assert not any(".0." in name for name in again(deep, gptq())["solved"])
    events = []
    resumed = run(deep, gptq(), tmp_path / "stopped", on_event=events.append)
    assert weights_of(resumed.folder) == weights_of(tmp_path / "plain") and len(resumed.layers) == 21
    assert sum(isinstance(event, LayerPortrait) for event in events) == 14


def test_without_room_or_permission_the_run_goes_on(deep, tmp_path, again, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE_SIZE", "150kB")
    again(deep, gptq())
    assert 0 < wb.cache().bytes <= 150_000
    (tmp_path / "file").touch()
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "file/cache"))
    assert again(deep, gptq())["passes"] == [0, 1, 2]


def test_it_can_be_turned_off_and_a_rerun_computes_anew(deep, tmp_path, folder, work, monkeypatch):
    run(deep, gptq(), tmp_path / "keyword", cache=False)
    with monkeypatch.context() as patch:
        patch.setenv("WORKBENCH_CACHE_SIZE", "off")
        run(deep, gptq(), tmp_path / "variable")
    assert not folder.exists()
    first = run(deep, gptq(), tmp_path / "first")
    work["passes"].clear()
    repeated = wb.rerun(first.folder, dataset=token_rows(16), output_dir=tmp_path / "rerun", on_event=[].append)
    assert repeated.is_identical and work["passes"] == [0, 1, 2]
    monkeypatch.setenv("WORKBENCH_CACHE_SIZE", "plenty")
    with pytest.raises(wb.WorkbenchError, match="WORKBENCH_CACHE_SIZE"):
        run(deep, gptq(), tmp_path / "mistyped")


def test_the_plan_and_the_command_show_it_and_clearing_spares_the_notes(deep, out, folder, capsys):
    keywords = {"dataset": token_rows(16), "evaluate": False, "device": "cpu"}
    assert "solved" not in repr(wb.plan(deep, gptq(), **keywords))
    run(deep, gptq(), out)
    plan = wb.plan(deep, ONE_CHANGED, **keywords)
    assert "has 20 solved layers and the calibration statistics" in repr(plan) and plan.seconds < plan.uncached_seconds
    assert "not used" in repr(wb.plan(deep, gptq(), cache=False, **keywords))
    assert folder.stat().st_mode & 0o077 == 0

    def size(*flags):
        assert cli.main(["cache", "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)["bytes"]

    assert size() == sum(file.stat().st_size for file in folder.iterdir()) > 0
    assert size("--clear") == 0 and not list(folder.iterdir()) and list(folder.parent.glob("run-*.json"))


def test_a_plan_needs_no_weight_file(deep, tmp_path):
    """It is so for a model on the Hub, of which only the headers have been read."""
    info = wb.inspect(source := shutil.copytree(deep, tmp_path / "source"))
    (source / "model.safetensors").unlink()
    assert "0 B of" in repr(wb.plan(info, gptq(), dataset=token_rows(16)))


def test_what_was_used_longest_ago_goes_first(folder, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE_SIZE", "450kB")
    values = {"values": torch.ones(25_000)}
    for key in "abc":
        DiskCache().keep(key, None, values)
    (folder / "killed.partial").write_bytes(bytes(100_000))
    for age, name in enumerate(["c.zip", "b.zip", "killed.partial", "a.zip"]):
        os.utime(folder / name, (1000 - age,) * 2)
    disk = DiskCache()
    assert disk.recall("a")
    for key in "de":
        disk.keep(key, None, values)
    assert sorted(file.name for file in folder.iterdir()) == ["a.zip", "c.zip", "d.zip", "e.zip"]


def test_writers_of_one_entry_leave_it_whole(folder):
    def write_and_read(number):
        DiskCache().keep("shared", number, {"values": torch.full((300, 1000), number)})
        ((about, tensors),) = DiskCache().recall("shared")
        return bool((tensors["values"] == about).all())

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(write_and_read, range(24)))
    assert [file.name for file in folder.iterdir()] == ["shared.zip"]
