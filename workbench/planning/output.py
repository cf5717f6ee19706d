"""The checkpoint that a plan will write: every tensor's shape, the config, and a form that its runtime reads."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import islice
from typing import Any

from workbench.errors import ModelError, Notice, RecipeError
from workbench.formats.compressed_tensors.config import RESHAPED, Reshaping, as_held
from workbench.formats.compressed_tensors.encoding import activation_specs, weight_specs
from workbench.formats.dense import dense_config
from workbench.models.skeleton import Skeleton, untied
from workbench.planning import readers
from workbench.planning.layer_plan import LayerPlan, Steps
from workbench.planning.model_info import ModelInfo
from workbench.planning.options import Options
from workbench.planning.quantization_config import Proof, spell
from workbench.planning.readers import Obstacle, expands_on_load, needs_bfloat16, server_obstacles, stock_obstacles
from workbench.planning.runtimes import SERVERS, TITLES
from workbench.planning.schemes import sizes_that_work
from workbench.planning.selection import Selection
from workbench.storage.lazy import Spec
from workbench.units import format_size


@dataclass(frozen=True)
class Output:
    specs: dict[str, Spec]
    config: dict[str, Any]
    stacks: dict[str, Reshaping]
    """The tensors that keep all their experts in them, because none of those is quantized."""


def lay_out(selection: Selection, steps: Steps, info: ModelInfo) -> Output:
    skeleton = info.skeleton
    config = dense_config(skeleton.checkpoint.config)
    plans = {f"{plan.layer.key}.weight": plan for plan in steps.layers.values()}
    reshaped = _reshaped(steps, skeleton)
    stacks = {key: shape for key, shape in skeleton.stacks.items() if key not in reshaped}
    specs = {key: Spec(tensor.shape, tensor.dtype) for key, tensor in as_held(skeleton.weights, stacks).items()}
    tied = (key for pair in skeleton.ties.items() for key in pair if key in plans and not plans[key].tied_to)
    changed = [plans[key].layer.name for key in tied if plans[key].changes or plans[key].quantization]
    if changed:
        specs |= {key: specs[shared] for key, shared in skeleton.ties.items()}
        config = untied(config)
        selection.note(None, f"{changed[0]} changes, so the head and the embedding table are no longer one tensor.")
    else:
        specs = {key: spec for key, spec in specs.items() if key not in skeleton.ties}

    stored: dict[str, Spec] = {}
    for key, spec in specs.items():
        if key in plans and (quantization := plans[key].quantization):
            found = layer_specs(plans[key])
            stored |= _with_source_scales(found, skeleton) if quantization.method == "kept" else found
        else:
            stored[key] = spec
    if steps.cache:
        for module, kind in ((module, kind) for module in steps.cache.modules for kind in "kv"):
            found = activation_specs(steps.cache.args.stored(), kind, skeleton.dtype, steps.cache.heads)
            found = {f"{skeleton.key_of(module)}.{name}": spec for name, spec in found.items()}
            stored |= _with_source_scales(found, skeleton) if steps.cache.kept else found
    if steps.cache or any(plan.quantization for plan in plans.values()):
        config = {**config, "quantization_config": spell(steps, info, stored)}
        config["quantization_config"] |= {"dequantize": True} if expands_on_load(steps, skeleton) else {}
    if (
        selection.runtime == "transformers"
        and needs_bfloat16(steps, skeleton)
        and not any(stock_obstacles(steps, skeleton))
    ):
        config = _in_bfloat16(config)
    if reshaped:
        config["quantization_config"][RESHAPED] = {key: asdict(shape) for key, shape in reshaped.items()}
    return Output(stored, config, stacks)


def _reshaped(steps: Steps, skeleton: Skeleton) -> dict[str, Reshaping]:
    """The tensors that are stored in another shape than the model's, because they are quantized."""
    layers = {f"{plan.layer.key}.weight": plan.layer for plan in steps.layers.values() if plan.quantization}
    found = {key: shape for key, shape in skeleton.stacks.items() if not layers.keys().isdisjoint(shape.matrices(key))}
    return found | {key: Reshaping(transposed=True) for key, layer in layers.items() if layer.transposed}


def layer_specs(plan: LayerPlan) -> dict[str, Spec]:
    """What stands in the files for a layer's weight, by key."""
    layer = plan.layer
    specs = {"weight": Spec((layer.rows, layer.columns), layer.dtype)}
    if plan.quantization:
        scheme = plan.quantization.stored
        specs = weight_specs(scheme, layer.rows, layer.columns, layer.dtype) if scheme.weights else specs
        specs |= activation_specs(scheme.input_activations, "input", layer.dtype)
        specs |= activation_specs(scheme.output_activations, "output", layer.dtype)
    return {f"{layer.key}.{name}": spec for name, spec in specs.items()}


def _with_source_scales(specs: dict[str, Spec], skeleton: Skeleton) -> dict[str, Spec]:
    """Scales that are kept keep their dtype too, which need not be the one that the source's config names."""
    source = skeleton.checkpoint.tensors
    return specs | {
        key: Spec(spec.shape, source[key].dtype)
        for key, spec in specs.items()
        if key.endswith("_scale") and key in source and min(spec.dtype.itemsize, source[key].dtype.itemsize) > 1
    }


def _in_bfloat16(config: dict[str, Any]) -> dict[str, Any]:
    inner = {"text_config": _in_bfloat16(config["text_config"])} if config.get("text_config") else {}
    return {**{key: value for key, value in config.items() if key != "torch_dtype"}, **inner, "dtype": "bfloat16"}


@dataclass(frozen=True)
class Readers:
    chosen_for: str
    obstacles: dict[str, list[Obstacle]]
    """To the form that is saved, by runtime."""
    tensor_parallel_sizes: list[int]

    @property
    def runtimes(self) -> list[str]:
        return [runtime for runtime, found in self.obstacles.items() if not found]

    def facts(self) -> list[tuple[str, str]]:
        names = [TITLES[runtime] for runtime in self.runtimes]
        doubtful = (x for x, found in self.obstacles.items() if found and not any(y.is_certain for y in found))
        facts = [("Read by", ", ".join([*names, *(f"perhaps {TITLES[runtime]}" for runtime in doubtful)]))]
        if self.tensor_parallel_sizes:
            facts.append(("Tensor-parallel sizes", ", ".join(map(str, self.tensor_parallel_sizes))))
        return facts


def choose_form(
    selection: Selection, steps: Steps, info: ModelInfo, output: Output, options: Options
) -> tuple[Options, Readers]:
    """`options` as the run must follow them. Raises if there is no form that its runtime reads."""
    obstacles = _obstacles(steps, info, output, options, selection.runtime)
    if selection.runtime == "transformers" and obstacles["transformers"] and not options.sparse_format:
        first, packed = obstacles["transformers"][0], obstacles
        options = replace(options, save_compressed=False)
        obstacles = _obstacles(steps, info, output, options, selection.runtime)
        others = " or ".join(repr(x) for x in packed if not any(found.is_certain for found in packed[x]))
        if readers.replaces_experts(info.skeleton) and not any(plan.changes for plan in steps.layers.values()):
            raise ModelError(f"{first.what}, and its dense form would be the source again. Pass runtime={others}.")
        selection.notices.append(first.warning(_cost_of_dense(info, output, others)))
    elif refusals := [found for found in obstacles[selection.runtime] if found.is_certain]:
        remedy = refusals[0].remedy or "Change that in the recipe"
        raise RecipeError(f"{refusals[0].what}. {remedy}, or name another runtime than {selection.runtime!r}.")
    selection.notices += _notices(selection, steps, info, obstacles, options)
    is_served = any(not any(found.is_certain for found in obstacles[server]) for server in SERVERS)
    return options, Readers(
        selection.runtime, obstacles, sizes_that_work(steps, info, options.save_compressed) * is_served
    )


def _obstacles(
    steps: Steps, info: ModelInfo, output: Output, options: Options, runtime: str
) -> dict[str, list[Obstacle]]:
    is_packed, skeleton = options.save_compressed, info.skeleton
    found = {"transformers": list(readers.stock_obstacles(steps, skeleton)) if is_packed else []}
    if is_packed and runtime != "transformers" and readers.needs_bfloat16(steps, skeleton):
        found["transformers"].append(Obstacle("transformers runs these weights only with dtype='bfloat16'"))
    found |= {server: list(server_obstacles(steps, server, is_packed)) for server in SERVERS}
    if options.sparse_format:
        found = {name: [Obstacle(f"{TITLES[name]} does not read bitmasks")] for name in found}
    elif is_packed and (quantization := output.config.get("quantization_config")):
        proof = Proof(steps, info, quantization)
        for name in (name for name in found if not any(x.is_certain for x in found[name])):
            misread = proof.transformers() if name == "transformers" else proof.server(name)
            found[name] += [Obstacle(f"{TITLES[name]} would misread {what}") for what in islice(misread, 1)]
    return found | {"workbench": []}


def _cost_of_dense(info: ModelInfo, output: Output, others: str) -> str:
    dense = sum(tensor.nbytes for key, tensor in info.skeleton.weights.items() if key not in info.skeleton.ties)
    packed = sum(spec.nbytes for spec in output.specs.values())
    return (
        f"So the same weights are saved dense, in {format_size(dense)} in place of {format_size(packed)}. "
        f"For the packed form, set runtime={others}"
    )


def _notices(
    selection: Selection, steps: Steps, info: ModelInfo, obstacles: dict[str, list[Obstacle]], options: Options
) -> Iterator[Notice]:
    """With a runtime named, only what concerns that one is a warning."""
    if not options.sparse_format:
        runtime = selection.runtime
        yield from (found.warning() for found in obstacles["vllm" if runtime == "transformers" else runtime])
        opened = "wb.load opens it, and wb.decompress makes a form that transformers loads"
        yield from (replace(found.warning(opened), level="note") for found in obstacles["transformers"][:1])
    is_for_stock = selection.runtime == "transformers" and options.save_compressed
    if is_for_stock and readers.needs_bfloat16(steps, info.skeleton):
        dtype = str(info.skeleton.dtype).removeprefix("torch.")
        message = f"transformers runs these weights only in bfloat16, so the config asks for that in place of {dtype}."
        yield Notice("note", f"{message} runtime='vllm' keeps the dtype.")
    if any(readers.rounds_activations(plan) and plan.layer.role == "expert" for plan in steps.layers.values()):
        yield Notice("note", "transformers does not quantize activations inside experts, so neither does our preview.")
