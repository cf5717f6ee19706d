import random

import pytest
import torch

from tests.formats.samples import Sample, assert_same, with_bitmasks
from workbench.errors import CheckpointError
from workbench.formats import bitmask
from workbench.storage import lazy
from workbench.storage.lazy import Spec, in_memory

DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn, torch.int8]


def lazily(tensors):
    return {name: in_memory(tensor) for name, tensor in tensors.items()}


def sparse_matrix(seed, two_of_four, dtype):
    """With an empty first row, negative zeros, and groups of four that keep fewer than two weights."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    shape = rng.randint(3, 20), 4 * rng.randint(1, 9) + (0 if two_of_four else rng.randint(1, 4))
    weight = torch.randn(shape, generator=generator).mul(20).round().clamp(-100, 100)
    noise = torch.rand(shape, generator=generator)
    weight *= noise < 0.7 if two_of_four else noise < 0.5
    if two_of_four:
        weight.view(-1, 4).scatter_(1, noise.view(-1, 4).argsort(1)[:, :2], 0)
    else:
        weight[1] = 3
    weight[0] = 0
    return weight.to(dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", ["sparse-24-bitmask", "sparse-bitmask"])
def test_any_sparse_matrix_is_written_and_read_in_any_rows(monkeypatch, layout, dtype):
    monkeypatch.setattr(lazy, "STEP_WEIGHTS", 50)
    for seed in range(20):
        weight = sparse_matrix(seed, layout == "sparse-24-bitmask", dtype)
        ours, config = bitmask.with_bitmasks(lazily({"fc.weight": weight}))
        assert (config["format"], config["targets"]) == (layout, ["fc"])
        ours = {name: tensor.read() for name, tensor in ours.items()}
        pattern, sparsity = (2, 4) if layout == "sparse-24-bitmask" else None, (weight.float() == 0).double().mean()
        foreseen = bitmask.Bitmask().layer_specs(Spec(weight.shape, dtype), None, float(sparsity), pattern)
        assert foreseen == {name.removeprefix("fc."): Spec(t.shape, t.dtype) for name, t in ours.items()}
        theirs = with_bitmasks(Sample({}, {"fc.weight": weight}, {}), layout, ["fc"]).tensors
        if layout == "sparse-bitmask":
            assert_same(ours, theirs)
        else:  # A group with spare zeros may keep any of them.
            assert {n: (t.shape, t.dtype) for n, t in ours.items()} == {
                n: (t.shape, t.dtype) for n, t in theirs.items()
            }
        for parts in (ours, theirs):
            found = bitmask.without_bitmasks(lazily(parts))["fc.weight"]
            assert_same({"all": found.read(), "some": found.rows(1, 3)}, {"all": weight, "some": weight[1:3]})


@pytest.mark.parametrize(
    ("layout", "part", "change", "message"),
    [
        ("sparse-24-bitmask", "bitmask", lambda mask: torch.full_like(mask, 0x0F), "two of every four weights"),
        ("sparse-24-bitmask", "bitmask", lambda mask: mask[1:], "does not fit"),
        ("sparse-24-bitmask", "compressed", lambda values: values[:, 1:], "two of every four values"),
        ("sparse-24-bitmask", "shape", None, "lacks its tensor 'shape'"),
        ("sparse-bitmask", "bitmask", torch.zeros_like, "disagrees with the number"),
        ("sparse-bitmask", "compressed", lambda values: values[1:], "disagrees with the number"),
        ("sparse-bitmask", "row_offsets", lambda offsets: offsets + 1000, "point outside"),
        ("sparse-bitmask", "row_offsets", lambda offsets: offsets.index_fill(0, torch.tensor(2), 9), "row_offsets"),
        ("sparse-bitmask", "row_offsets", None, "neither row_offsets"),
    ],
)
def test_parts_that_disagree_are_refused_by_layer(layout, part, change, message):
    weight = torch.tensor([1.0, 0, 0, 2]).repeat(4, 4).bfloat16()
    parts = with_bitmasks(Sample({}, {"fc.weight": weight}, {}), layout, ["fc"]).tensors
    tensor = parts.pop(f"fc.{part}")
    parts |= {f"fc.{part}": change(tensor)} if change else {}
    with pytest.raises(CheckpointError, match=f"layer fc .*{message}"):
        bitmask.without_bitmasks(lazily(parts))["fc.weight"].read()
