"""The checkpoint that a plan will write: every tensor's shape, the config, and a format that its runtime reads."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from workbench.errors import ModelError, Notice, RecipeError
from workbench.formats.blocks import BlockType, TextModel
from workbench.formats.config import WIDE_FLOATS, dense_config, ties_by_files
from workbench.formats.interface import Format, Obstacle, QuantizationFormat
from workbench.formats.output_model import OutputModel
from workbench.formats.reading import WORKING_FORMAT, translated_layers
from workbench.formats.reshaping import Reshaping, as_held
from workbench.formats.writing import format_for
from workbench.models.layers import Layer
from workbench.models.sharing import declared_ties
from workbench.models.skeleton import Skeleton, untied
from workbench.planning.block_output import Target
from workbench.planning.block_schemes import mix_of
from workbench.planning.layer_plan import LayerPlan, Steps
from workbench.planning.model_info import ModelInfo
from workbench.planning.options import Options
from workbench.planning.readers import names_in_runtimes, obstacles, output_model, runtime_named
from workbench.planning.runtimes import SERVERS, TITLES
from workbench.planning.schemes import sizes_that_work
from workbench.planning.selection import Selection
from workbench.storage.lazy import Spec, Tensors
from workbench.units import format_size

_OTHER_RUNTIMES = ("transformers", *SERVERS)


@dataclass(frozen=True)
class BlockOutput:
    """The GGUF or MLX files that are written from a run's shards."""

    target: Target
    types: dict[Layer, BlockType]
    mix: str | None
    bytes: int

    def text_model(self, stored: Mapping[str, Spec]) -> TextModel:
        return self.target.text_model(stored, self.types, self.mix)


@dataclass(frozen=True)
class Output:
    """What the run itself writes. An output in another format is converted from that at the end."""

    format: QuantizationFormat
    model: OutputModel
    specs: dict[str, Spec]
    config: dict[str, Any]
    stacks: dict[str, Reshaping]
    """The tensors that keep all their experts in them, because none of those is quantized."""
    blocks: BlockOutput | None = None


def lay_out(selection: Selection, steps: Steps, info: ModelInfo, max_shard_size: int) -> Output:
    skeleton = info.skeleton
    model = output_model(steps, skeleton, selection.runtime)
    config = dense_config(skeleton.checkpoint.config)
    plans = {f"{plan.layer.key}.weight": plan for plan in steps.layers.values()}
    stacks = {key: shape for key, shape in skeleton.stacks.items() if key not in model.reshaped}
    dense = {key: Spec(tensor.shape, tensor.dtype) for key, tensor in as_held(skeleton.weights, stacks).items()}

    if ties_by_files(config.get("model_type")):
        _refuse_changing_ties(steps, skeleton)
    tied = (plans[key] for pair in skeleton.ties.items() for key in pair if key in plans)
    if changed := [plan.layer.name for plan in tied if not plan.tied_to and (plan.algorithms or plan.quantization)]:
        dense |= {key: dense[shared] for key, shared in skeleton.ties.items()}
        config = untied(config)
        selection.note(None, f"{changed[0]} changes, so the head and the embedding table are no longer one tensor.")
    else:
        dense = {key: spec for key, spec in dense.items() if key not in skeleton.ties}

    specs: dict[str, Spec] = {}
    keeps_codes = any(plan.quantization and plan.quantization.method == "kept" for plan in plans.values())
    source = _stored_parts(skeleton) if keeps_codes else skeleton.checkpoint.tensors
    for key, spec in dense.items():
        if key in plans and (quantization := plans[key].quantization):
            parts = layer_specs(plans[key])
            specs |= _with_source_dtypes(parts, source) if quantization.method == "kept" else parts
        else:
            specs[key] = spec
    if cache := steps.cache:
        parts = WORKING_FORMAT.kv_cache_specs(model.kv_cache, skeleton.dtype, cache.heads)
        parts = {f"{skeleton.key_of(module)}.{name}": spec for module in cache.modules for name, spec in parts.items()}
        specs |= _with_source_dtypes(parts, source) if cache.kept else parts
    if target := selection.target:
        specs = {key: spec for key, spec in specs.items() if target.holds(key)}
        types = {plan.layer: plan.block_type for plan in plans.values() if plan.block_type}
        size = target.format.size(target.text_model(specs, types), max_shard_size)
        return Output(WORKING_FORMAT, model, specs, config, stacks, BlockOutput(target, types, mix_of(selection), size))
    if model.is_quantized:
        config = WORKING_FORMAT.config(config, model, names_in_runtimes(info), specs)
    return Output(WORKING_FORMAT, model, specs, config, stacks)


def _refuse_changing_ties(steps: Steps, skeleton: Skeleton) -> None:
    for name in (name.removesuffix(".weight") for pair in declared_ties(skeleton.model).items() for name in pair):
        if (plan := steps.layers.get(name)) and (plan.algorithms or plan.quantization):
            raise RecipeError(
                f"transformers ties {name} to other layers of a {type(skeleton.model).__name__} whatever its config "
                "says, so it cannot be compressed. Add it to ignore."
            )


def layer_specs(plan: LayerPlan, output_format: Format = WORKING_FORMAT) -> dict[str, Spec]:
    """Return the specs of the tensors that stand for a layer's weight in the files, by key."""
    layer, scheme = plan.layer, plan.quantization.stored if plan.quantization else None
    weight = Spec((layer.rows, layer.columns), layer.dtype)
    if plan.block_type:
        parts = plan.block_type.specs(*weight.shape)
    else:
        parts = output_format.layer_specs(weight, scheme, plan.sparsity, plan.pattern)
    return {f"{layer.key}.{name}": spec for name, spec in parts.items()}


def _stored_parts(skeleton: Skeleton) -> Tensors:
    """Return the source's tensors, with those of another tool's format under the keys that the output gives them."""
    layers = translated_layers(skeleton.checkpoint)
    translated = {f"{key}.{name}": part for key, layer in layers.items() for name, part in layer.parts.items()}
    return skeleton.checkpoint.tensors | translated


def _with_source_dtypes(specs: dict[str, Spec], source: Tensors) -> dict[str, Spec]:
    """Scales that are kept keep their dtype too, which need not be the one that the source's config names."""
    floats = WIDE_FLOATS.values()
    kept = (key for key in specs if key in source and specs[key].dtype in floats and source[key].dtype in floats)
    return specs | {key: Spec(specs[key].shape, source[key].dtype) for key in kept}


@dataclass(frozen=True)
class Readers:
    """Which runtimes load the output as it is saved."""

    chosen_for: str
    obstacles: dict[str, list[Obstacle]]
    """By the name of the runtime."""
    tensor_parallel_sizes: list[int]

    @property
    def runtimes(self) -> list[str]:
        return [runtime for runtime in self.obstacles if not self.obstacles[runtime]]

    def facts(self) -> list[tuple[str, str]]:
        sure = [TITLES[runtime] for runtime in self.runtimes]
        doubtful = [f"perhaps {TITLES[runtime]}" for runtime in _may_load(self.obstacles) if self.obstacles[runtime]]
        facts = [("Read by", ", ".join(sure + doubtful))]
        if self.tensor_parallel_sizes:
            facts.append(("Tensor-parallel sizes", ", ".join(map(str, self.tensor_parallel_sizes))))
        return facts


def choose_form(
    selection: Selection, steps: Steps, info: ModelInfo, output: Output, options: Options
) -> tuple[Options, Readers]:
    """Return `options` as the run must follow them, and who reads the result. Raises if its runtime cannot.

    An output for transformers is saved dense if transformers cannot load it packed.
    """
    runtime = selection.runtime
    if output.blocks:
        return options, Readers(runtime, {runtime: [], "workbench": []}, [])
    by_runtime = _obstacles_by_runtime(output, info, options)
    if runtime == "transformers" and by_runtime[runtime] and not options.sparse_format:
        first = by_runtime[runtime][0]
        others = " or ".join(map(repr, _may_load(by_runtime)))
        if output.model.architecture.replaces_experts and not any(plan.algorithms for plan in steps.layers.values()):
            raise ModelError(f"{first.what}, and its dense form would be the source again. Pass runtime={others}.")
        selection.notices.append(_warning(first, steps, _cost_of_dense(info, output, others)))
        options = replace(options, save_compressed=False)
        by_runtime = _obstacles_by_runtime(output, info, options)
    elif refusal := _first_certain(by_runtime[runtime]):
        remedy = refusal.remedy or "Change that in the recipe"
        raise RecipeError(f"{refusal.what}. {remedy}, or name another runtime than {runtime!r}.")
    selection.notices += _notices(output.model, steps, by_runtime, options)
    if (task := info.skeleton.task).name != "generation" and output.model.is_quantized:
        untried = Obstacle(f"No server has been tried with a quantized model for {task.title}", is_certain=False)
        by_runtime |= {name: [*by_runtime[name], untried] for name in SERVERS}
    is_served = not set(SERVERS).isdisjoint(_may_load(by_runtime))
    sizes = sizes_that_work(steps, info, options.save_compressed) if is_served else []
    return options, Readers(runtime, by_runtime, sizes)


def _obstacles_by_runtime(output: Output, info: ModelInfo, options: Options) -> dict[str, list[Obstacle]]:
    saved_as = format_for(options.save_compressed, options.sparse_format)
    by_runtime = {name: list(obstacles(output.model, name, saved_as)) for name in _OTHER_RUNTIMES}
    if saved_as is output.format and output.model.is_quantized:
        names = names_in_runtimes(info)
        for name in _may_load(by_runtime):
            misreadings = output.format.misreadings(output.config, output.model, names, runtime_named(name))
            by_runtime[name] += islice(misreadings, 1)
    return by_runtime | {"workbench": []}


def _first_certain(candidates: Iterable[Obstacle]) -> Obstacle | None:
    return next((obstacle for obstacle in candidates if obstacle.is_certain), None)


def _may_load(by_runtime: dict[str, list[Obstacle]]) -> list[str]:
    return [runtime for runtime in by_runtime if not _first_certain(by_runtime[runtime])]


def _cost_of_dense(info: ModelInfo, output: Output, others: str) -> str:
    dense = sum(tensor.nbytes for key, tensor in info.skeleton.weights.items() if key not in info.skeleton.ties)
    packed = sum(spec.nbytes for spec in output.specs.values())
    return (
        f"So the same weights are saved dense, in {format_size(dense)} in place of {format_size(packed)}. "
        f"For the packed form, set runtime={others}"
    )


def _notices(
    model: OutputModel, steps: Steps, by_runtime: dict[str, list[Obstacle]], options: Options
) -> Iterator[Notice]:
    """Only what concerns the named runtime is a warning. An output for transformers should suit vLLM too."""
    if not options.sparse_format:
        for obstacle in by_runtime["vllm" if model.runtime == "transformers" else model.runtime]:
            yield _warning(obstacle, steps)
        for obstacle in by_runtime["transformers"][:1]:
            remedy = "wb.load opens it, and wb.decompress makes a form that transformers loads"
            yield replace(_warning(obstacle, steps, remedy), level="note")
    yield from format_for(options.save_compressed, options.sparse_format).notices(model)
    if any(layer.role == "expert" and layer.rounds_activations for layer in model.quantized):
        yield Notice("note", "transformers does not quantize activations inside experts, so neither does our preview.")


def _warning(obstacle: Obstacle, steps: Steps, consequence: str = "") -> Notice:
    """Return a warning that points at the step which quantizes the obstacle's layer."""
    quantization = steps.layers[obstacle.layer].quantization if obstacle.layer else None
    step = quantization.step if quantization else None
    message = " ".join(f"{part}." for part in (obstacle.what, consequence or obstacle.remedy) if part)
    return Notice("warning", message, step, None if step is None else obstacle.setting)
