import pytest
import torch
from compressed_tensors.compressors import BaseCompressor

from tests.formats.samples import DOWN_PROJ, FORMATS, assert_same, quantized, scheme_named, twins
from workbench.formats.compressed_tensors.encoding import pack
from workbench.formats.reading import WORKING_FORMAT, dense_tensors, quantized_layers, working_contents
from workbench.methods.grid import Grid
from workbench.storage import lazy
from workbench.storage.lazy import Spec, in_memory
from workbench.storage.source import Checkpoint


def checkpoint_of(sample):
    return Checkpoint("sample", None, sample.config, {name: in_memory(t) for name, t in sample.tensors.items()})


@pytest.mark.parametrize("name", FORMATS)
def test_effective_weights_pack_into_the_tensors_that_they_came_from(name):
    (sample, _), scheme = twins(name, [DOWN_PROJ]), scheme_named(name)
    weight = sample.effective[f"{DOWN_PROJ}.weight"]
    scales = quantized_layers(checkpoint_of(sample))[DOWN_PROJ].scales_on(Grid.of(scheme.weights, weight.dtype))
    foreseen = WORKING_FORMAT.layer_specs(Spec((64, 128), weight.dtype), scheme, 0, None)
    packed = WORKING_FORMAT.pack(scheme, weight, scales, rows=64)
    packed["weight_scale"] = packed["weight_scale"].to(foreseen["weight_scale"].dtype)  # As the shard writer does.
    parts = {key.rpartition(".")[2]: tensor for key, tensor in sample.tensors.items() if key.startswith(DOWN_PROJ)}
    assert_same(packed, {part: tensor for part, tensor in parts.items() if part.startswith("weight")})
    assert foreseen == {part: Spec(tuple(tensor.shape), tensor.dtype) for part, tensor in parts.items()}


@pytest.mark.parametrize("name", FORMATS)
def test_any_rows_are_read_and_packed_as_the_whole_is(monkeypatch, name):
    """Large layers go in slices and steps, whose edges fall inside blocks and words."""
    monkeypatch.setattr(lazy, "STEP_WEIGHTS", 7 * 128)
    packed, unpacked = twins(name, [DOWN_PROJ])
    views = [(dense_tensors(checkpoint_of(packed)), packed.effective)]
    views.append((WORKING_FORMAT.encode(working_contents(checkpoint_of(unpacked))).tensors, packed.tensors))
    for found, expected in views:
        for key in (key for key in expected if key.startswith(DOWN_PROJ) and len(expected[key]) == 64):
            assert_same({key: found[key].rows(13, 50)}, {key: expected[key][13:50]})


@pytest.mark.parametrize("zero_point", [-128, -37, 127])
def test_a_grid_finer_than_bf16_keeps_every_weight(zero_point):
    """Every 8-bit code, under every scale that bf16 has between two powers of two."""
    scale = (torch.arange(128, 256) / 2**14).bfloat16()[:, None]
    weight = (torch.arange(-128, 128) - zero_point).bfloat16() * scale
    scales = {"weight_scale": scale, "weight_zero_point": torch.full((128, 1), zero_point, dtype=torch.int8)}
    scheme = scheme_named("w8a8-asymmetric")
    compressor = BaseCompressor.get_value_from_registry(scheme.format)
    assert torch.equal(compressor.decompress(pack(scheme, weight, scales), scheme)["weight"], weight)

    sample = quantized("w8a8-asymmetric", keys=[DOWN_PROJ], packed=False)
    sample.tensors = {f"fc.{part}": tensor for part, tensor in {**scales, "weight": weight}.items()}
    assert torch.equal(dense_tensors(checkpoint_of(sample))["fc.weight"].read(), weight)
