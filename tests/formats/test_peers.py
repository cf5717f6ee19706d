"""Our files in the peers' readers, and theirs in ours. `make peer-check` sets up their environments."""

import os
import subprocess

import pytest
import torch

import workbench as wb
from tests.formats import peer
from tests.formats.samples import Q_PROJ, assert_same, linears, plain, pruned, quantized, stored
from workbench.engine.saving import repack

pytestmark = [
    pytest.mark.peer,
    pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning", "ignore:You passed"),
]

STRUCTURES = {"sparse-24-bitmask": "2:4", "sparse-bitmask": 0.6}
BOTH_RELEASES = ["W4A16", "W4A16_ASYM", "W8A16", "W8A8", "FP8", "FP8_BLOCK", "NVFP4", "MXFP4A16", "int3", "cache"]
THEIRS = {
    "pruning": [
        *(f"{scheme}+{layout}" for scheme in ("plain", "FP8_DYNAMIC", "FP8", "W8A8") for layout in STRUCTURES),
        *("g_idx", "int6-asymmetric", *BOTH_RELEASES),
    ],
    "current": ["table", "MXFP8A16", *BOTH_RELEASES],
}
UNREADABLE_BY_PRUNING = ["FP8_BLOCK", "MXFP4A16"]
OURS = [(name, layout) for name in (None, "fp8-dynamic", "fp8-static", "w8a8") for layout in STRUCTURES]


@pytest.fixture(scope="module")
def run_peer(pytestconfig):
    def run(release, *arguments):
        python = pytestconfig.rootpath / ".venv-peers" / release / "bin" / "python"
        assert python.exists(), f"{python} is missing. Run `make peer-check`."
        environment = {**os.environ, "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
        command = [python, "-m", "tests.formats.peer", *arguments]
        subprocess.run(command, check=True, cwd=pytestconfig.rootpath, env=environment)

    return run


@pytest.fixture(scope="module")
def their_folders(run_peer, tmp_path_factory):
    roots = {release: tmp_path_factory.mktemp(release) for release in THEIRS}
    for release, root in roots.items():
        run_peer(release, "write", *(root / case for case in THEIRS[release]))
    old, new = ([roots[release] / case for case in THEIRS[release]] for release in ("pruning", "current"))
    run_peer("pruning", "read", *(folder for folder in old if folder.name not in UNREADABLE_BY_PRUNING))
    for folder in (*new, *(folder for folder in old if folder.name in UNREADABLE_BY_PRUNING)):
        peer.read(folder)
    return roots


@pytest.mark.parametrize(("release", "case"), [(release, case) for release in THEIRS for case in THEIRS[release]])
def test_what_llm_compressor_saved_is_sound_and_decompresses_to_its_weights(their_folders, tmp_path, release, case):
    folder = their_folders[release] / case
    parts = {name.rpartition(".")[2] for name in stored(folder)}
    assert ("bitmask" in parts, "weight_g_idx" in parts) == ("+" in case, case == "g_idx")
    assert ("weight_scale" in parts) != case.startswith("plain")
    assert wb.verify(folder).problems == []
    assert_same(stored(wb.decompress(folder, tmp_path / "dense")), torch.load(f"{folder}.pt"))


@pytest.fixture(scope="module")
def our_folders(run_peer, tmp_path_factory):
    """One layer of each is not sparse, and the tensors of the others lie in many shards."""
    root, found = tmp_path_factory.mktemp("ours"), {}
    for name, layout in OURS:
        sample = pruned(STRUCTURES[layout], [key for key in linears(plain()) if key != Q_PROJ])
        sample = quantized(name, sample, packed=False) if name else sample
        source = sample.save(root / f"{name}-{layout}-source")
        folder = repack(source, root / f"{name}-{layout}", sparse_format="bitmask", max_shard_size="15kB")
        found[name, layout] = folder, sample.effective
    run_peer("pruning", "read", *(folder for folder, _ in found.values()))
    return found


@pytest.mark.parametrize(("name", "layout"), OURS)
def test_compressed_tensors_reads_our_bitmasks(our_folders, name, layout):
    folder, effective = our_folders[name, layout]
    assert sum(key.endswith(".bitmask") for key in stored(folder)) == 13
    assert_same(torch.load(f"{folder}.pt"), effective)
