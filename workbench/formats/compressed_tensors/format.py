"""compressed-tensors as a format, in its packed and its dense form."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import torch

from workbench.errors import Notice
from workbench.formats.compressed_tensors import consistency, decoding, encoding, runtimes, targets
from workbench.formats.compressed_tensors.activations import activation_specs
from workbench.formats.compressed_tensors.config import KINDS, QUANT_METHODS, quantization_config, with_quantization
from workbench.formats.compressed_tensors.layers import find_layers
from workbench.formats.config import Config
from workbench.formats.interface import (
    Audit,
    Contents,
    Format,
    Misfit,
    ModelLayout,
    Obstacle,
    QuantizationFormat,
    Reader,
)
from workbench.formats.output_model import Names, OutputModel, Runtime
from workbench.formats.reshaping import RESHAPED
from workbench.methods.grid import Scales
from workbench.storage.lazy import Spec, Tensors

if TYPE_CHECKING:
    from workbench.recipe.schemes import Scheme


class CompressedTensors(Reader, QuantizationFormat):
    """Packed codes beside their scales. A stored scheme is a `QuantizationScheme` with a format and no targets."""

    quant_methods = QUANT_METHODS
    suffixes = ("weight_scale",)

    def decode(self, contents: Contents) -> Tensors:
        quantization, layers = quantization_config(contents.config), find_layers(contents)
        return contents.tensors if quantization is None else decoding.decode(contents, quantization, layers)

    def audit(self, contents: Contents, model: ModelLayout) -> Audit:
        quantization = quantization_config(contents.config)
        if quantization is None:
            return Audit()
        return consistency.audit(contents.tensors, quantization, find_layers(contents), model)

    def stored_scheme(self, scheme: "Scheme", is_embedding: bool) -> Any:
        from compressed_tensors.quantization import QuantizationScheme

        kinds = {kind: args.stored() for kind in KINDS if (args := getattr(scheme, kind))}
        try:
            layout = encoding.format_of(QuantizationScheme(targets=[], **kinds))
        except NotImplementedError as error:
            raise Misfit(f"{error}. Use strategy tensor or token.") from None
        if is_embedding and layout == "pack-quantized" and kinds["weights"].num_bits == 8:
            layout = "int-quantized"  # The size is the same, and transformers loads an embedding in this form as it is.
        return QuantizationScheme(targets=[], format=layout, **kinds)

    def check_grid(self, scheme: Any) -> None:
        args = scheme.weights
        grid = (args.type, args.num_bits, args.strategy, args.group_size, args.scale_dtype)
        is_nvfp4 = grid == ("float", 4, "tensor_group", 16, torch.float8_e4m3fn)
        is_mx = grid == ("float", args.num_bits, "group", 32, torch.uint8)
        is_special = args.scale_dtype or args.strategy == "tensor_group" or (args.type == "float" and args.num_bits < 8)
        if is_special and not is_nvfp4 and not is_mx:
            raise Misfit(
                "these weights have no storage format. Floats under 8 bits, tensor_group and scale_dtype go together "
                "only as NVFP4 (tensor_group, group_size 16, scale_dtype float8_e4m3fn) or MX (group, group_size 32, "
                "scale_dtype uint8). The schemes NVFP4A16 and MXFP4A16 spell those out."
            )

    def layer_specs(
        self, weight: Spec, scheme: Any, sparsity: float, pattern: tuple[int, int] | None
    ) -> dict[str, Spec]:
        specs = {"weight": weight}
        if scheme is None:
            return specs
        if scheme.weights:
            specs = encoding.weight_specs(scheme, weight.height, weight.width, weight.dtype)
        specs |= activation_specs(scheme.input_activations, "input", weight.dtype)
        return specs | activation_specs(scheme.output_activations, "output", weight.dtype)

    def kv_cache_specs(self, args: Any, dtype: torch.dtype, heads: int) -> dict[str, Spec]:
        return activation_specs(args, "k", dtype, heads) | activation_specs(args, "v", dtype, heads)

    def pack(self, scheme: Any, weight: torch.Tensor, scales: Scales, rows: int) -> dict[str, torch.Tensor]:
        parts = {"weight_scale": scales.scale}
        if scales.zero_point is not None:
            parts["weight_zero_point"] = scales.zero_point.to(torch.int8)
        if scales.global_scale is not None:
            parts["weight_global_scale"] = scales.global_scale
        if scheme.weights.strategy == "tensor":
            parts = {name: tensor.reshape(1) for name, tensor in parts.items()}
        packed = encoding.pack(scheme, weight, parts)
        if "weight_shape" in packed:
            packed["weight_shape"] = torch.tensor([rows, weight.shape[1]])
        return packed

    def encode(self, contents: Contents) -> Contents:
        return encoding.to_packed(contents)

    def config(self, dense: Config, model: OutputModel, names: Names, keys: Iterable[str]) -> Config:
        writer = targets.TargetWriter(model, names)
        # `with_quantization` fills in the entries that are None here. They only keep their place in the file.
        section: Config = {
            "quant_method": QUANT_METHODS[0],
            "format": None,
            "quantization_status": None,
            "config_groups": None,
            "ignore": writer.ignore(),
            "kv_cache_scheme": None if model.kv_cache is None else model.kv_cache.model_dump(mode="json"),
            "version": None,
        }
        if runtimes.expands_on_load(model):
            section["dequantize"] = True
        if model.reshaped:
            section[RESHAPED] = {key: asdict(shape) for key, shape in model.reshaped.items()}
        config = with_quantization(dense, section, keys, writer.config_groups(), is_packed_here=True)
        if _is_switched_to_bfloat16(model) and not any(runtimes.transformers_obstacles(model)):
            return _in_bfloat16(config)
        return config

    def obstacles(self, model: OutputModel, runtime: Runtime) -> Iterator[Obstacle]:
        if runtime.name == "transformers":
            yield from runtimes.transformers_obstacles(model)
            if model.runtime != "transformers" and runtimes.needs_bfloat16(model):
                yield Obstacle("transformers runs these weights only with dtype='bfloat16'")
        else:
            yield from runtimes.server_obstacles(model, runtime)

    def loads_experts(self, scheme: Any) -> bool:
        return runtimes.loads_experts(scheme)

    def misreadings(self, config: Config, model: OutputModel, names: Names, runtime: Runtime) -> Iterator[Obstacle]:
        return targets.misreadings(config["quantization_config"], model, names, runtime)

    def notices(self, model: OutputModel) -> Iterator[Notice]:
        if _is_switched_to_bfloat16(model):
            dtype = str(model.architecture.dtype).removeprefix("torch.")
            yield Notice(
                "note",
                f"transformers runs these weights only in bfloat16, so the config asks for that in place of {dtype}. "
                "runtime='vllm' keeps the dtype.",
            )


class Dense(Format):
    """Effective weights in the model's dtype. Only quantized activations still need a `quantization_config`."""

    def layer_specs(
        self, weight: Spec, scheme: Any, sparsity: float, pattern: tuple[int, int] | None
    ) -> dict[str, Spec]:
        return {"weight": weight}

    def encode(self, contents: Contents) -> Contents:
        return encoding.to_dense(contents)

    def obstacles(self, model: OutputModel, runtime: Runtime) -> Iterator[Obstacle]:
        if runtime.name != "transformers":
            yield from runtimes.kv_cache_obstacles(model, runtime)


def _is_switched_to_bfloat16(model: OutputModel) -> bool:
    return model.runtime == "transformers" and runtimes.needs_bfloat16(model)


def _in_bfloat16(config: Config) -> Config:
    changed = {key: value for key, value in config.items() if key != "torch_dtype"}
    if config.get("text_config"):
        changed["text_config"] = _in_bfloat16(config["text_config"])
    return changed | {"dtype": "bfloat16"}
