"""The form in which a plan's output is saved, so that the runtime that it is for reads it rightly."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

from workbench.engine.budget.runtimes import SERVERS, TITLES
from workbench.engine.options import Options
from workbench.engine.planning.output import Output
from workbench.engine.planning.readers import stock
from workbench.engine.planning.readers.obstacle import Obstacle
from workbench.engine.planning.readers.proof import Proof
from workbench.engine.planning.readers.servers import server_obstacles
from workbench.engine.planning.selection import Selection
from workbench.engine.planning.steps import Steps
from workbench.engine.planning.survey import Survey
from workbench.engine.planning.tensor_parallel import sizes_that_work
from workbench.errors import ModelError, Notice, RecipeError
from workbench.units import format_size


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
    selection: Selection, steps: Steps, survey: Survey, output: Output, options: Options
) -> tuple[Options, Readers]:
    """`options` as the run must follow them. Raises if there is no form that its runtime reads."""
    obstacles = _obstacles(steps, survey, output, options, selection.runtime)
    if selection.runtime == "transformers" and obstacles["transformers"] and not options.sparse_format:
        first, packed = obstacles["transformers"][0], obstacles
        options = replace(options, save_compressed=False)
        obstacles = _obstacles(steps, survey, output, options, selection.runtime)
        others = " or ".join(repr(x) for x in packed if not any(found.is_certain for found in packed[x]))
        if stock.replaces_experts(survey.skeleton) and not any(plan.changes for plan in steps.layers.values()):
            raise ModelError(f"{first.what}, and its dense form would be the source again. Pass runtime={others}.")
        selection.notices.append(first.warning(_cost_of_dense(survey, output, others)))
    elif refusals := [found for found in obstacles[selection.runtime] if found.is_certain]:
        remedy = refusals[0].remedy or "Change that in the recipe"
        raise RecipeError(f"{refusals[0].what}. {remedy}, or name another runtime than {selection.runtime!r}.")
    selection.notices += _notices(selection, steps, survey, obstacles, options)
    is_served = any(not any(found.is_certain for found in obstacles[server]) for server in SERVERS)
    return options, Readers(
        selection.runtime, obstacles, sizes_that_work(steps, survey, options.save_compressed) * is_served
    )


def _obstacles(
    steps: Steps, survey: Survey, output: Output, options: Options, runtime: str
) -> dict[str, list[Obstacle]]:
    is_packed, skeleton = options.save_compressed, survey.skeleton
    found = {"transformers": list(stock.stock_obstacles(steps, skeleton)) if is_packed else []}
    if is_packed and runtime != "transformers" and stock.needs_bfloat16(steps, skeleton):
        found["transformers"].append(Obstacle("transformers runs these weights only with dtype='bfloat16'"))
    found |= {server: list(server_obstacles(steps, server, is_packed)) for server in SERVERS}
    if options.sparse_format:
        found = {name: [Obstacle(f"{TITLES[name]} does not read bitmasks")] for name in found}
    elif is_packed and (quantization := output.config.get("quantization_config")):
        proof = Proof(steps, survey, quantization)
        for name in (name for name in found if not any(x.is_certain for x in found[name])):
            misread = proof.transformers() if name == "transformers" else proof.server(name)
            found[name] += [Obstacle(f"{TITLES[name]} would misread {what}") for what in islice(misread, 1)]
    return found | {"workbench": []}


def _cost_of_dense(survey: Survey, output: Output, others: str) -> str:
    dense = sum(tensor.nbytes for key, tensor in survey.skeleton.weights.items() if key not in survey.skeleton.ties)
    packed = sum(spec.nbytes for spec in output.specs.values())
    return (
        f"So the same weights are saved dense, in {format_size(dense)} in place of {format_size(packed)}. "
        f"For the packed form, set runtime={others}"
    )


def _notices(
    selection: Selection, steps: Steps, survey: Survey, obstacles: dict[str, list[Obstacle]], options: Options
) -> Iterator[Notice]:
    """With a runtime named, only what concerns that one is a warning."""
    if not options.sparse_format:
        runtime = selection.runtime
        yield from (found.warning() for found in obstacles["vllm" if runtime == "transformers" else runtime])
        opened = "wb.load opens it, and wb.decompress makes a form that transformers loads"
        yield from (replace(found.warning(opened), level="note") for found in obstacles["transformers"][:1])
    is_for_stock = selection.runtime == "transformers" and options.save_compressed
    if is_for_stock and stock.needs_bfloat16(steps, survey.skeleton):
        dtype = str(survey.skeleton.dtype).removeprefix("torch.")
        message = f"transformers runs these weights only in bfloat16, so the config asks for that in place of {dtype}."
        yield Notice("note", f"{message} runtime='vllm' keeps the dtype.")
    if any(stock.rounds_activations(plan) and plan.layer.role == "expert" for plan in steps.layers.values()):
        yield Notice("note", "transformers does not quantize activations inside experts, so neither does our preview.")
