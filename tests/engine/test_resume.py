"""A run that ends early goes on from its last finished block, and ends with the bytes of an unbroken one."""

import errno
import os
import random
import signal
import subprocess
import sys
import threading
from types import SimpleNamespace

import psutil
import pytest
import torch

import workbench as wb
from tests.runs import STATIC_RECIPE, finish, in_block, run, stop, weights_of
from tests.tiny import tiny_checkpoint, tiny_model, token_rows
from tests.ui.gate import until
from workbench.engine import resume
from workbench.engine.events import Progress
from workbench.engine.reporter import Reporter
from workbench.storage.writer import ShardWriter

BLOCKS = 3
RECIPES = {
    "gptq": "w4a16",
    "no data": pytest.param("fp8", marks=pytest.mark.slow),
    "awq": pytest.param(
        wb.AWQModifier(n_grid=2) + wb.QuantizationModifier(scheme="W4A16_ASYM"), marks=pytest.mark.slow
    ),
    "static scales": pytest.param(STATIC_RECIPE, marks=pytest.mark.slow),
    "in sequence, with the head": pytest.param(
        wb.GPTQModifier(scheme="W4A16", sequential_update=True, ignore=[]), marks=pytest.mark.slow
    ),
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("resume") / "source", num_hidden_layers=BLOCKS)


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_stopped_again_and_again_it_ends_as_an_unbroken_run(source, tmp_path, recipe):
    keywords = {"max_shard_size": "100kB", "batch_size": 8}
    whole, out = run(source, recipe, tmp_path / "whole", **keywords), tmp_path / "out"
    stop(in_block(1), source, recipe, out, **keywords)
    stop(in_block(2), source, recipe, out, **keywords)
    stop(lambda event: isinstance(event, Progress) and event.phase == "verify", source, recipe, out, **keywords)
    resumed, worked_on = finish(source, recipe, out, **keywords)
    assert worked_on == [] and weights_of(out) == weights_of(whole.folder)
    assert resumed.layers.equals(whole.layers)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "whole"]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mixtral", "gemma3n_text"])
def test_experts_and_state_that_blocks_pass_on_resume_too(tmp_path, family):
    shared = {"num_kv_shared_layers": 1, "layer_types": ["full_attention"] * 3, "vocab_size_per_layer_input": 272}
    shared |= {"hidden_size_per_layer_input": 16, "laurel_rank": 16, "activation_sparsity_pattern": [0.0] * 3}
    source = tiny_checkpoint(tmp_path / "source", family, num_hidden_layers=3, **shared if "gemma" in family else {})
    whole = run(source, "sparse-50", tmp_path / "whole")
    stop(in_block(2), source, "sparse-50", tmp_path / "out")
    resumed, worked_on = finish(source, "sparse-50", tmp_path / "out")
    assert worked_on == [2] and weights_of(resumed.folder) == weights_of(whole.folder)


@pytest.mark.parametrize("other", ["weights", "recipe", "data", "batches", "wish"])
def test_another_run_never_picks_up_the_state(tmp_path, other):
    source = tiny_checkpoint(tmp_path / "source")
    stop(in_block(1), source, "w4a16", tmp_path / "out")
    if other == "weights":
        before = (source / "model.safetensors").stat()
        tiny_model(seed=1).save_pretrained(source)
        os.utime(source / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))
    recipe = wb.GPTQModifier(scheme="W4A16", dampening_frac=0.2) if other == "recipe" else "w4a16"
    changes = {"data": {"dataset": token_rows(16, seed=1)}, "batches": {"batch_size": 2}, "wish": {"resume": False}}
    result, worked_on = finish(source, recipe, tmp_path / "out", **changes.get(other, {}))
    assert worked_on == [0, 1] and ("so it is not used" in repr(result)) == (other != "wish")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "source"]


def test_a_loaded_model_is_known_by_its_values(tmp_path):
    stop(in_block(1), tiny_model(), "w4a16", tmp_path / "out")
    changed = tiny_model()
    changed.model.layers[0].mlp.up_proj.weight.data[-1, -1] += 0.5
    stop(lambda event: isinstance(event, Progress) and event.detail.endswith(".0"), changed, "w4a16", tmp_path / "out")
    assert finish(tiny_model(), "w4a16", tmp_path / "out")[1] == [1]


def test_a_full_disk_is_named_and_the_run_goes_on_once_there_is_room(source, tmp_path, monkeypatch):
    put = ShardWriter._put

    def fill_up(self, name, *more):
        if name.endswith("2.mlp.up_proj.weight_packed"):
            raise OSError(errno.ENOSPC, "No space left on device")
        put(self, name, *more)

    with monkeypatch.context() as patch, pytest.raises(wb.WorkbenchError, match=r"(?s)Free some space.*2 of 3 blocks"):
        patch.setattr(ShardWriter, "_put", fill_up)
        run(source, "w4a16", tmp_path / "out")
    assert finish(source, "w4a16", tmp_path / "out")[1] == [2]
    assert weights_of(tmp_path / "out") == weights_of(run(source, "w4a16", tmp_path / "whole").folder)


@pytest.mark.parametrize(("worth_syncing_after", "worked_on"), [(0, [2]), (1e9, [0, 1, 2])])
def test_after_a_restart_only_what_reached_the_disk_counts(source, out, monkeypatch, worth_syncing_after, worked_on):
    monkeypatch.setattr(resume, "_WORTH_SYNCING_SECONDS", worth_syncing_after)
    stop(in_block(2), source, "w4a16", out)
    monkeypatch.setattr(resume, "_boot", lambda: "another")
    result, blocks = finish(source, "w4a16", out)
    assert blocks == worked_on and ("starts over" in repr(result)) == (0 in worked_on)


def test_two_runs_cannot_write_one_output(source, out):
    def intrude(event):
        if in_block(1)(event):
            with pytest.raises(wb.WorkbenchError, match="Another run is writing"):
                run(source, "w4a16", out, overwrite=True)
            refused.append(event)

    refused = []
    assert wb.verify(run(source, "w4a16", out, on_event=intrude).folder) and refused


KILLS = """
import os, signal, sys, threading
from tests.runs import run
import transformers.models.llama.modeling_llama
source, out, *delays = sys.argv[1:]
for delay in map(float, delays):
    def doom(event):
        if getattr(event, "detail", ""):
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
    if not (child := os.fork()):
        run(source, "w4a16", out, on_event=doom)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    if os.path.exists(out):
        break
"""


@pytest.mark.slow
def test_killed_at_random_moments_it_ends_as_an_unbroken_run(tmp_path, pytestconfig):
    source, out = tiny_checkpoint(tmp_path / "source", num_hidden_layers=12), tmp_path / "out"
    delays = [str(random.Random(seed).uniform(0, 0.25)) for seed in range(5)]
    command = [sys.executable, "-c", KILLS, source, out, *delays]
    statuses = subprocess.run(command, cwd=pytestconfig.rootpath, check=True, capture_output=True, text=True).stdout
    assert str(-signal.SIGKILL) in statuses.split()
    if not out.exists():
        run(source, "w4a16", out)
    assert weights_of(out) == weights_of(run(source, "w4a16", tmp_path / "whole").folder)


@pytest.mark.parametrize("resumes", [True, False])
def test_the_record_has_the_time_and_the_peak_of_every_attempt_that_it_builds_on(source, out, monkeypatch, resumes):
    with monkeypatch.context() as patch:
        patch.setattr(Reporter, "seconds", property(lambda self: 1000.0))
        patch.setattr(psutil.Process, "memory_info", lambda self: SimpleNamespace(rss=10**15))
        patch.setattr("workbench.api.lifecycle.require_memory", lambda *_: None)
        stop(in_block(1), source, "fp8", out)
    result = run(source, "fp8", out, resume=resumes)
    assert (result.seconds > 1000, result.peak_bytes == 10**15) == (resumes, resumes)


def test_only_a_listener_that_says_so_gets_memory_samples_while_the_run_is_busy():
    def calls(feeds_plots):
        threads = []

        def listener(event):
            threads.append(threading.current_thread())

        listener.feeds_plots = feeds_plots
        with Reporter(listener, torch.device("cpu")) as reporter:
            until(lambda: len(threads) + len(reporter._unreported) > 1)
            reporter.tick()
        return set(threads) - {threading.current_thread()}

    assert calls(True) and not calls(False)
