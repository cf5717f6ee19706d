import json
import random

import pytest
import torch

from tests.formats.samples import read_shard, shards_of, stored
from workbench.errors import CheckpointError
from workbench.storage.lazy import LazyTensor, Spec, in_memory
from workbench.storage.source import open_checkpoint
from workbench.storage.writer import ShardWriter, stored_bytes

DTYPES = [torch.bfloat16, torch.float32, torch.float8_e4m3fn, torch.int8, torch.int64, torch.bool, torch.float16]
BOTH_KINDS = pytest.mark.parametrize("safe", [True, False], ids=["safetensors", "pickle"])


def specs_of(tensors):
    return {name: Spec(tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()}


def write(folder, tensors, limit=10**9, safe=True):
    """The tensors arrive in the opposite order to the planned one."""
    writer = ShardWriter(folder, specs_of(tensors), limit, safe)
    for name in reversed(tensors):
        writer.write(name, tensors[name])
    writer.close()
    return writer.notices


def random_tensors(rng):
    """Scalars, empty tensors and transposed views among them, with names that need escaping."""
    generator, found = torch.Generator().manual_seed(rng.randrange(2**32)), {}
    for index in range(rng.randint(1, 30)):
        shape = [rng.choice([0, 1, 1, 3, 8, 17, 17]) for _ in range(rng.randint(0, 3))]
        tensor = torch.randn(shape, generator=generator).mul(9).to(rng.choice(DTYPES))
        name = rng.choice(["block", 'é"', "x" * 200]) + f".{index}.weight"
        found[name] = tensor.transpose(0, -1) if rng.random() < 0.3 else tensor
    return found


def described(tensors):
    return {name: (tensor.dtype, tensor.shape, tensor.double().tolist()) for name, tensor in tensors.items()}


@BOTH_KINDS
@pytest.mark.parametrize("seed", range(25))
def test_any_tensors_at_any_shard_size(tmp_path, seed, safe):
    rng = random.Random(seed)
    tensors, limit = random_tensors(rng), int(2 ** rng.uniform(6, 17))
    notices = write(tmp_path, tensors, limit, safe)

    shards = {path: read_shard(path) for path in shards_of(tmp_path)}
    too_large = [path for path in shards if path.stat().st_size > limit]
    assert all(len(shards[path]) == 1 for path in too_large)
    assert len(notices) == bool(too_large)
    assert described(stored(tmp_path)) == described(tensors)
    assert described({name: t.read() for name, t in open_checkpoint(tmp_path).tensors.items()}) == described(tensors)

    indexes = [json.loads(path.read_text()) for path in tmp_path.glob("*.index.json")]
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
        "weight_map": {name: path.name for path in shards for name in shards[path]},
    }
    assert indexes == [index] * (len(shards) > 1)
    if safe:
        assert stored_bytes(specs_of(tensors), limit) == sum(path.stat().st_size for path in shards)


@BOTH_KINDS
def test_the_header_counts_towards_the_limit(tmp_path_factory, safe):
    tensors = {f"layer.{index}.weight": torch.ones(1000) for index in range(4)}
    whole = tmp_path_factory.mktemp("whole")
    write(whole, tensors, safe=safe)
    limit = shards_of(whole)[0].stat().st_size - 1
    assert limit > 16_000

    split = tmp_path_factory.mktemp("split")
    assert write(split, tensors, limit, safe) == []
    assert [path.stat().st_size <= limit for path in shards_of(split)] == [True, True]


@BOTH_KINDS
def test_a_larger_tensor_gets_its_own_shard_and_a_notice(tmp_path, safe):
    tensors = {"first": torch.ones(4), "table": torch.ones(100, 100), "third": torch.ones(4), "last": torch.ones(4)}
    (notice,) = write(tmp_path, tensors, 10_000, safe)
    assert [sorted(read_shard(path)) for path in shards_of(tmp_path)] == [["first"], ["table"], ["last", "third"]]
    assert "table (40.0 kB)" in notice.message
    assert "first" not in notice.message


def test_a_large_tensor_is_asked_for_in_slices_of_at_most_32_mb(tmp_path):
    asked = []

    def rows(start, stop):
        asked.append((stop - start) * 4096)
        return torch.arange(start, stop, dtype=torch.int32)[:, None].expand(-1, 1024)

    lazy = LazyTensor((9000, 1024), torch.int32, rows)
    writer = ShardWriter(tmp_path, {"table": lazy}, 10**9)
    writer.copy("table", lazy)
    writer.close()
    assert max(asked) <= 32_000_000 < sum(asked) == lazy.nbytes
    assert stored(tmp_path)["table"][:, -1].tolist() == list(range(9000))


@pytest.mark.parametrize("dtype", [torch.float8_e5m2, torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("value", "word"), [("nan", "NaN"), ("-nan", "NaN"), ("inf", "infinite"), ("-inf", "infinite")]
)
def test_values_that_are_not_finite_are_refused_by_name(tmp_path, dtype, value, word):
    extremes = [torch.finfo(dtype).max, torch.finfo(dtype).min, -0.0]
    write(tmp_path, {"mlp.weight_scale": torch.tensor(extremes, dtype=torch.float64).to(dtype)})
    with pytest.raises(CheckpointError, match=rf"mlp\.weight_scale holds {word}"):
        write(tmp_path, {"mlp.weight_scale": torch.tensor([1.0, float(value)]).to(dtype)})


def test_fp8_nan_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match=r"mlp\.weight holds NaN"):
        write(tmp_path, {"mlp.weight": torch.tensor([448, float("nan")]).to(torch.float8_e4m3fn)})


def test_masks_and_bounds_may_be_infinite(tmp_path):
    tensors = {"attn.mask": torch.tensor([0, -torch.inf]), "clip.input_max": torch.tensor(torch.inf)}
    write(tmp_path, tensors)
    assert described(stored(tmp_path)) == described(tensors)


def test_only_what_was_planned_is_taken_and_all_of_it_is_needed(tmp_path):
    writer = ShardWriter(tmp_path, specs_of({"a": torch.ones(2), "b": torch.ones(2)}), 10**9)
    writer.write("a", torch.ones(2))
    for name, tensor in [("c", torch.ones(2)), ("b", torch.ones(3)), ("b", torch.ones(2).int())]:
        with pytest.raises(CheckpointError, match="was planned"):
            writer.write(name, tensor)
    with pytest.raises(CheckpointError, match="b is on the meta device"):
        writer.write("b", torch.ones(2, device="meta"))
    with pytest.raises(CheckpointError, match="b never arrived"):
        writer.close()


def test_tensors_of_one_shape_are_still_different_tensors():
    assert len({in_memory(torch.zeros(2)), in_memory(torch.ones(2))}) == 2
