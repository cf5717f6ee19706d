"""A planned output or a finished checkpoint, as a runtime would load it."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch

from workbench.errors import WorkbenchError
from workbench.formats.bitmask import bitmask_layers
from workbench.formats.blocks import BlockFormat, TextModel
from workbench.formats.compressed_tensors.layers import Storage
from workbench.formats.interface import Obstacle
from workbench.formats.reading import block_format_of, quantized_layers, source_format_of
from workbench.formats.writing import format_for
from workbench.models.layers import tied_layers
from workbench.models.skeleton import Skeleton
from workbench.planning.block_output import Target
from workbench.planning.gpus import Gpus, gpus_for
from workbench.planning.inheritance import inherit
from workbench.planning.layer_plan import LayerPlan, Steps, StepsBuilder
from workbench.planning.model_info import ModelInfo
from workbench.planning.output import layer_specs
from workbench.planning.plan import Plan
from workbench.planning.readers import obstacles, output_model
from workbench.planning.runtimes import PRESETS, RUNTIMES, SERVERS, TITLES
from workbench.planning.schemes import misfits, sizes_that_work
from workbench.planning.selection import Selection
from workbench.recipe.modifiers import ConstantPruningModifier
from workbench.recipe.recipe import Recipe
from workbench.storage.gguf.model import to_entries
from workbench.storage.lazy import Spec

_USUAL_ORDER = ("llama.cpp", "mlx", "vllm", "transformers", "workbench")
_ON_EVERY_RANK = ("q_a_proj", "kv_a_proj_with_mqa", "gate", "router")
"""The matrices that tensor parallelism does not split."""
_BY_KV_HEAD = ("k_proj", "v_proj")


@dataclass(frozen=True)
class ServedModel:
    skeleton: Skeleton
    steps: Steps
    stored: Mapping[str, Spec]
    """The tensors of its files, by key. For GGUF and MLX they are as those formats hold them."""
    refusals: Mapping[str, str]
    """Why each runtime that does not load it does not."""
    tensor_parallel_sizes: list[int]
    is_packed: bool = False
    is_tied: bool = True
    """False if a recipe gives the head a tensor of its own."""
    keeps_packing: bool = False
    """Whether transformers runs it packed, as it does other tools' formats with those tools' kernels."""

    @classmethod
    def of_plan(cls, plan: Plan) -> "ServedModel":
        skeleton, output, options = plan.skeleton, plan.output, plan.options
        is_tied = not (plan.steps.tied and output.config.get("tie_word_embeddings") is False)
        if blocks := output.blocks:
            stored = _as_written(blocks.target.format, blocks.text_model(output.specs))
            return cls(skeleton, plan.steps, stored, _only_for(blocks.target.format), [], True, is_tied)
        refusals = _refusals(plan.readers.obstacles)
        stored = output.specs if options.save_compressed else _dense(skeleton, is_tied)
        return cls(skeleton, plan.steps, stored, refusals, plan.tensor_parallel_sizes, options.save_compressed, is_tied)

    @classmethod
    def of_checkpoint(cls, info: ModelInfo) -> "ServedModel":
        skeleton, checkpoint = info.skeleton, info.skeleton.checkpoint
        steps = _stored_steps(info)
        if block_format := block_format_of(checkpoint):
            return cls(skeleton, steps, checkpoint.tensors, _only_for(block_format), [], True)
        if source_format := source_format_of(checkpoint):
            refusals = _unconverted()
            if "bitsandbytes" in source_format.quant_methods:
                refusals["vllm"] = "vLLM needs a plugin for bitsandbytes"
            sizes = sizes_that_work(steps, info, is_packed=True)
            return cls(skeleton, steps, checkpoint.tensors, refusals, sizes, is_packed=True, keeps_packing=True)

        # A loaded model is dense beside its scales, and is packed as it is saved.
        is_loaded, layers = checkpoint.model is not None, quantized_layers(checkpoint).values()
        is_packed = any(is_loaded or layer.storage is not Storage.UNPACKED for layer in layers)
        saved_as = format_for(True, "bitmask") if bitmask_layers(checkpoint.tensors) else format_for(is_packed, None)
        model = output_model(steps, skeleton, "transformers")
        refusals = _refusals({name: obstacles(model, name, saved_as) for name in (*SERVERS, "transformers")})
        sizes = [] if refusals.keys() >= set(SERVERS) else sizes_that_work(steps, info, is_packed)
        stored = _packed(checkpoint.tensors, steps) if is_loaded else checkpoint.tensors
        return cls(skeleton, steps, stored, refusals, sizes, is_packed)

    @classmethod
    def of_export(cls, info: ModelInfo, output_format: BlockFormat) -> "ServedModel":
        """What `wb.export` makes of a model that is not quantized."""
        model = Target.of(info, output_format).text_model(_dense(info.skeleton, is_tied=True), {})
        return cls(info.skeleton, _stored_steps(info), _as_written(output_format, model), _only_for(output_format), [])

    @property
    def usual_runtime(self) -> str:
        """That of its format, or else vLLM if that loads it."""
        return next(name for name in _USUAL_ORDER if name not in self.refusals)

    def require_loaded_by(self, runtime: str, ranks: int) -> None:
        if refusal := self.refusals.get(runtime):
            others = " or ".join(repr(name) for name in RUNTIMES if name not in self.refusals)
            raise WorkbenchError(f"{refusal}. Pass runtime={others}, or use a recipe for {TITLES[runtime]}.")
        if ranks > 1 and runtime not in SERVERS:
            raise WorkbenchError(
                f"tensor_parallel_size is for vLLM and SGLang. For {TITLES[runtime]}, leave it out and give the memory "
                "of all the devices together."
            )
        for reason in misfits(self.steps, self.skeleton.model.config.get_text_config(), ranks, self.is_packed):
            sizes = ", ".join(map(str, self.tensor_parallel_sizes))
            raise WorkbenchError(f"With tensor_parallel_size={ranks}, {reason}. These sizes work: {sizes}.")

    def expands_in(self, runtime: str) -> bool:
        return runtime == "workbench" or (runtime == "transformers" and not self.keeps_packing)

    def weight_bytes(self, runtime: str, ranks: int = 1) -> int:
        """What the weights take on each rank, once the runtime has loaded them."""
        if runtime in PRESETS:
            return sum(spec.nbytes for spec in self.stored.values())
        tensors = _dense(self.skeleton, self.is_tied) if self.expands_in(runtime) else self.stored
        heads = getattr(self.skeleton.model.config.get_text_config(), "num_key_value_heads", None) if ranks > 1 else 1
        total = 0.0
        for key, size in loaded_bytes(self.skeleton, tensors, runtime, self.is_tied).items():
            module = key.rpartition(".")[0].rpartition(".")[2]
            if len(tensors[key].shape) < 2 or module in _ON_EVERY_RANK:
                total += size
            else:
                total += size / (min(ranks, heads) if module in _BY_KV_HEAD and type(heads) is int else ranks)
        return math.ceil(total)

    def gpus(self, runtime: str) -> Gpus:
        """Only the servers have kernels that depend on the generation."""
        if runtime not in SERVERS:
            return Gpus()
        quantized = (plan.quantization for plan in self.steps.layers.values() if self.is_packed)
        return gpus_for({each.label: each.stored for each in quantized if each}.values())


def loaded_bytes(skeleton: Skeleton, tensors: Mapping[str, Spec], runtime: str, is_tied: bool = True) -> dict[str, int]:
    """The size in the runtime of each tensor that it loads. The layers for multi-token prediction are not loaded."""
    skipped = {*skeleton.extra_keys, *(skeleton.ties if is_tied else ())}
    is_halved = runtime_dtype(skeleton, runtime) != skeleton.dtype
    return {
        key: spec.nbytes // (2 if is_halved and spec.dtype == torch.float32 else 1)
        for key, spec in tensors.items()
        if key not in skipped and f"{key.rpartition('.')[0]}.weight" not in skipped
    }


def runtime_dtype(skeleton: Skeleton, runtime: str) -> torch.dtype:
    """The servers run a float32 model in 16 bits."""
    return torch.bfloat16 if runtime in SERVERS and skeleton.dtype == torch.float32 else skeleton.dtype


def _stored_steps(info: ModelInfo) -> Steps:
    """The schemes that a checkpoint has, as a recipe that changes nothing would inherit them."""
    steps = StepsBuilder(
        {layer.name: LayerPlan(layer) for layer in info.layers}, tied_layers(info.skeleton, info.layers)
    )
    selection = Selection(Recipe([ConstantPruningModifier()]), info.blocks, info.layers, info.modules, "workbench")
    inherit(selection, steps, info.skeleton)
    return Steps(steps.layers, cache=steps.cache, tied=steps.tied)


def _dense(skeleton: Skeleton, is_tied: bool) -> dict[str, Spec]:
    own = {key: tensor for key, tensor in skeleton.weights.items() if key not in skeleton.ties}
    return {**own, **({} if is_tied else {key: own[shared] for key, shared in skeleton.ties.items()})}


def _as_written(output_format: BlockFormat, model: TextModel) -> Mapping[str, Spec]:
    """GGUF has float32 for small tensors, and 16 bits for the other matrices."""
    if output_format.library != "gguf":
        return model.tensors
    types = {f"{name}.weight": kind.name for name, kind in model.types.items()}
    entries = to_entries(model.tensors, types, model.origin.family, model.origin.config)
    return {name: Spec((entry.nbytes,), torch.uint8) for name, entry in entries.items()}


def _packed(tensors: Mapping[str, Spec], steps: Steps) -> dict[str, Spec]:
    plans = {plan.layer.key: plan for plan in steps.layers.values() if plan.args}
    rest = {key: spec for key, spec in tensors.items() if key.rpartition(".")[0] not in plans or key.endswith(".bias")}
    return rest | {key: spec for plan in plans.values() for key, spec in layer_specs(plan).items()}


def _refusals(found: Mapping[str, Iterable[Obstacle]]) -> dict[str, str]:
    """The first certain obstacle of each runtime, for a model in safetensors."""
    first = {name: next((x.what for x in found[name] if x.is_certain), None) for name in found}
    return {name: what for name, what in first.items() if what} | _unconverted()


def _only_for(output_format: BlockFormat) -> dict[str, str]:
    others = (name for name in RUNTIMES if name not in (output_format.runtime, "workbench"))
    return {name: f"{output_format.title} is not for {TITLES[name]}" for name in others}


def _unconverted() -> dict[str, str]:
    return {
        name: f"{TITLES[name]} reads only its own format, as {preset} writes it" for name, preset in PRESETS.items()
    }
