"""A real vLLM serves what we write, and gives each token the probability that our preview does."""

import os
import re

import pytest
import torch

import workbench as wb
from tests.release.vllm_server import NotServed, serving
from tests.runs import PACKED_PRESETS, run, train
from tests.tiny import tiny_checkpoint

pytestmark = pytest.mark.serve

TEXT = "A small model reads this text, and gives each of its letters a chance. 0123456789! " * 3
SIZES = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "vocab_size": 320, "initializer_range": 0.04}
FITS = {"fit-4-8": {"bits": 6}, "fit-4-16": {"bits": 7, "widths": [4]}}
EVERY_BUILD_HAS = ("w4a16", "w4a16-awq", "w8a8", "sparse-50", "sparse-2of4", "sparse-2of4-distill", "fit-4-16")
NO_KERNEL = re.compile(r"Failed to find a kernel.*")
BF16_NOISE = 0.01


@pytest.fixture(scope="module")
def python():
    if not (path := os.environ.get("VLLM_PYTHON")):
        pytest.fail("Set VLLM_PYTHON to an interpreter that has vLLM's CPU build.")
    return path


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("served") / "model", dtype=torch.bfloat16, **SIZES)


def previewed(folder, model):
    """Both models' log-probabilities. With no room to answer in, a preview scores the prompt itself."""
    (answers,) = wb.preview(folder, model, TEXT, max_memory="1MB", device="cpu")
    return torch.tensor([[x.token.original, x.token.compressed] for x in answers.tokens]).log().T


def spread(first, second):
    return float((first - second).square().mean().sqrt())


@pytest.mark.parametrize("name", [*PACKED_PRESETS, *FITS])
def test_vllm_agrees_with_the_preview(python, model, name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    recipe = wb.fit(model, **FITS[name], num_calibration_samples=8, device="cpu") if name in FITS else name
    result = (train if "distill" in name else run)(model, recipe, tmp_path / "out")
    assert name not in FITS or result.layers.scheme.nunique() > 1
    original, ours = previewed(result.folder, model)
    # Rounding activations turns the last bit of a product into a whole step, so two programs' errors are independent.
    _, unrounded = previewed(wb.decompress(result.folder, tmp_path / "dense"), model)
    try:
        with serving(python, result.folder, tmp_path / "vllm.log") as score:
            theirs = torch.tensor(score(TEXT))
    except NotServed as refusal:
        if name in EVERY_BUILD_HAS or not (reason := NO_KERNEL.search(str(refusal))):
            raise
        pytest.skip(f"{name}: {reason[0]}")
    gap, damage = spread(theirs, ours), spread(theirs, original)
    with capsys.disabled():
        print(f"\n{name}: vLLM is {gap:.4f} nats from our preview, and {damage:.4f} from the original")
    assert gap < BF16_NOISE + 2**0.5 * spread(ours, unrounded)
