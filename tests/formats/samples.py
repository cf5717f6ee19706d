"""Small checkpoints in every format, made by compressed-tensors and safetensors without any code of ours."""

import copy
import json
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from compressed_tensors import __version__
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file

from tests.tiny import tiny_model


def _int(bits, strategy="group", **more):
    return {"num_bits": bits, "strategy": strategy, **({"group_size": 32} if strategy == "group" else {}), **more}


def _fp8(strategy, **more):
    return {"num_bits": 8, "type": "float", "strategy": strategy, **more}


# The preset that each format starts from, and its weights where those are not the preset's.
FORMATS = {
    **{f"int{bits}": ("W4A16", _int(bits)) for bits in range(2, 9)},
    **{f"int{bits}-asymmetric": ("W4A16", _int(bits, symmetric=False)) for bits in (3, 4, 8)},
    "int4-channel": ("W4A16", _int(4, "channel")),
    "int4-tensor-asymmetric": ("W4A16", _int(4, "tensor", symmetric=False)),
    "w8a8": ("W8A8", None),
    "w8a8-asymmetric": ("W8A8", _int(8, "channel", symmetric=False)),
    "w4afp8": ("W4AFP8", _int(4)),
    "fp8-static": ("FP8", None),
    "fp8-dynamic": ("FP8_DYNAMIC", None),
    "fp8-weights": ("W8A16", _fp8("channel")),
    "fp8-block": ("FP8_BLOCK", _fp8("block", block_structure=[16, 32])),
    "fp8-ragged-block": ("FP8_BLOCK", _fp8("block", block_structure=[24, 48])),
    **{name.lower(): (name, None) for name in ("NVFP4", "NVFP4A16", "MXFP4", "MXFP6A16", "MXFP8")},
}
Q_PROJ = "model.layers.0.self_attn.q_proj"
DOWN_PROJ = "model.layers.1.mlp.down_proj"
TABLE = "model.embed_tokens"


def quick_only(cases, *quick):
    """The cases of a test, of which all but `quick` are marked slow."""
    assert set(quick) <= set(cases)
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]


@dataclass
class Sample:
    config: dict
    tensors: dict
    effective: dict
    """The dense weights that compressed-tensors makes of `tensors`."""

    @property
    def quantization(self):
        return self.config["quantization_config"]

    def save(self, folder, shards=1):
        """Tensors are dealt out in turn, so a weight and its scales never share a shard if there are three."""
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(self.config))
        names = sorted(self.tensors)
        files = [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
        for number, file in enumerate(files if shards > 1 else ["model.safetensors"]):
            part = {name: self.tensors[name].clone().contiguous() for name in names[number::shards]}
            save_file(part, folder / file, {"format": "pt"})
        if shards > 1:
            index = {
                "metadata": {"total_size": sum(tensor.nbytes for tensor in self.tensors.values())},
                "weight_map": {name: files[number % shards] for number, name in enumerate(names)},
            }
            (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        return folder


@cache
def _plain(family, dtype, tied):
    with tempfile.TemporaryDirectory() as folder:
        tiny_model(family, dtype, tie_word_embeddings=tied).save_pretrained(folder)
        return config_of(Path(folder)), stored(Path(folder))


def plain(family="llama", dtype=torch.bfloat16, tied=False):
    config, tensors = copy.deepcopy(_plain(family, dtype, tied))
    return Sample(config, tensors, dict(tensors))


def linears(sample):
    """The keys of the blocks' matrices, without the routers of experts."""
    keys = (name.removesuffix(".weight") for name, tensor in sample.effective.items() if tensor.dim() == 2)
    return sorted(key for key in keys if ".layers." in key and not key.endswith(".gate"))


def pruned(structure, keys=None, **options):
    """`structure` is "2:4", or the share of weights to set to zero."""
    sample = plain(**options)
    for key in keys or linears(sample):
        weight = sample.tensors[f"{key}.weight"]
        groups = weight.view(-1, 4) if structure == "2:4" else weight.view(1, -1)
        count = 2 if structure == "2:4" else int(structure * weight.numel())
        groups.scatter_(1, groups.abs().argsort(1)[:, :count], 0)
    return sample


def scheme_named(name, targets=("Linear",)):
    preset, weights = FORMATS[name]
    settings = preset_name_to_scheme(preset, list(targets)).model_dump()
    scheme = QuantizationScheme.model_validate(settings | ({"weights": weights} if weights else {}))
    scheme.format = infer_module_format(torch.nn.Linear, scheme).value
    return scheme


def scales_for(weight, args):
    """Min-max scales, as compressed-tensors keeps them beside a weight that is not packed yet."""
    rows, columns = weight.shape
    cells = {"tensor": weight.shape, "channel": (1, columns), "block": args.block_structure}
    height, width = cells.get(args.strategy, (1, args.group_size))
    padded = torch.nn.functional.pad(weight, (0, -columns % width, 0, -rows % height))
    tiles = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    outer = generate_gparam(weight.min(), weight.max()) if args.strategy == "tensor_group" else None
    scale, zero = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), args, outer)
    shape = (1,) if args.strategy == "tensor" else scale.shape
    found = {"weight_scale": scale.to(weight.dtype).reshape(shape), "weight_zero_point": zero.reshape(shape)}
    return found if outer is None else {**found, "weight_global_scale": outer}


def quantized(name, sample=None, *, keys=None, targets=("Linear",), packed=True):
    """Adds a config group to `sample`. Without `packed`, the weights lie on the grid, beside their scales."""
    sample, scheme = sample or plain(), scheme_named(name, targets)
    compressor = BaseCompressor.get_value_from_registry(scheme.format)
    for key in keys or linears(sample):
        weight = sample.tensors.pop(f"{key}.weight")
        parts = {"weight": weight, **scales_for(weight, scheme.weights)}
        if (inputs := scheme.input_activations) and inputs.dynamic is not True:
            is_local = inputs.dynamic == "local"
            scale = torch.full((1,), 0.25, dtype=torch.float32 if is_local else weight.dtype)
            parts["input_global_scale" if is_local else "input_scale"] = scale
        compressed = compressor.compress(parts, scheme)
        effective = compressor.decompress(compressed, scheme)["weight"].to(weight.dtype)
        sample.effective[f"{key}.weight"] = effective
        kept = compressed if packed else {**parts, "weight": effective}
        sample.tensors |= {f"{key}.{part}": tensor.detach() for part, tensor in kept.items()}
    groups = sample.config.get("quantization_config", {}).get("config_groups", {})
    layout = scheme.format if packed else "dense"
    groups[f"group_{len(groups)}"] = scheme.model_dump(mode="json") | {"format": layout}
    sample.config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "version": __version__,
        "config_groups": groups,
        "format": layout if len(groups) == 1 else "mixed-precision",
        "ignore": ["lm_head", r"re:.*\.gate$"],
        "quantization_status": "compressed" if packed else "decompressed",
    }
    return sample


def twins(name, keys=None):
    """One model, packed and not, with no choice of codes: fp32 tells all 256 apart, and FP4 zeros are positive."""
    dtype = torch.float32 if name == "int8-asymmetric" else torch.bfloat16
    packed, unpacked = (quantized(name, plain(dtype=dtype), keys=keys, packed=choice) for choice in (True, False))
    for key, codes in packed.tensors.items():
        if "fp4" in name and key.endswith("weight_packed"):
            for nibble, sign in [(0x0F, 0x08), (0xF0, 0x80)]:
                codes[codes & nibble == sign] ^= sign
    return packed, unpacked


def with_bitmasks(sample, layout, keys=None, targets=("Linear",), ignore=("lm_head",)):
    """The layouts of compressed-tensors 0.14, restated. The tests marked `peer` hold that release itself against us."""
    for key in keys or linears(sample):
        weight = sample.tensors.pop(f"{key}.weight")
        values, shape = weight.float(), torch.tensor(weight.shape)
        if layout == "sparse-bitmask":
            mask = values != 0
            parts = {"shape": shape, "compressed": values[mask], "row_offsets": mask.sum(1).cumsum(0) - mask.sum(1)}
        else:
            groups = values.view(-1, 4).abs()
            mask = torch.zeros_like(groups).scatter_(1, groups.topk(2).indices, 1).bool().view(weight.shape)
            parts = {"shape": shape.view(2, 1), "compressed": values[mask].view(len(weight), -1)}
        parts["compressed"] = parts["compressed"].to(weight.dtype)
        parts["bitmask"] = torch.from_numpy(np.packbits(mask.numpy(), axis=1, bitorder="little"))
        sample.tensors |= {f"{key}.{part}": tensor for part, tensor in parts.items()}
    section = sample.config.setdefault("quantization_config", {"quant_method": "compressed-tensors"})
    structure = "unstructured" if layout == "sparse-bitmask" else "2:4"
    section["sparsity_config"] = {
        "format": layout,
        "sparsity_structure": structure,
        "targets": list(targets),
        "ignore": list(ignore),
    }
    return sample


def shards_of(folder):
    return sorted([*folder.glob("*.safetensors"), *folder.glob("*.bin")])


def read_shard(path):
    return torch.load(path, weights_only=True) if path.suffix == ".bin" else load_file(path)


def stored(folder):
    """Every tensor in a folder, as safetensors or torch reads it."""
    return {name: tensor.clone() for path in shards_of(folder) for name, tensor in read_shard(path).items()}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_same(found, expected):
    """The same names, dtypes, shapes and values. A negative zero counts as a zero."""
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(found[name].double(), tensor.double()), name
