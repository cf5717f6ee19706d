"""`wb.importance`: how much each block and each expert of a model matters."""

from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from typing import Any

from workbench.algorithms.cuts.depth import damage_without
from workbench.algorithms.cuts.experts import experts_in, saliency_of
from workbench.api.fit import weighing_options
from workbench.budget.sensitivity import sensitivity_plan
from workbench.display import Summarised, Summary, Table
from workbench.engine.activations import ActivationCache, ActivationStream
from workbench.engine.events import Listener
from workbench.engine.reporter import Reporter, listening
from workbench.engine.run import working
from workbench.errors import some
from workbench.models.runner import SequentialRunner, runner_for
from workbench.planning.model_info import open_model_info
from workbench.planning.plan import Plan
from workbench.storage.adapter import with_base
from workbench.storage.runs import scratch_folder


@dataclass(frozen=True, repr=False)
class Importance(Summarised):
    """By the names that a cut's `drop` and `ignore` take."""

    model: str
    blocks: dict[str, float]
    """The KL divergence without each block alone. It is empty if the blocks depend on each other in other ways."""
    experts: dict[str, float]
    """REAP's saliency: the mean size of an expert's output, times its gate. It compares within a block."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def summary(self) -> Summary:
        facts, tables = [], []
        for kind, figure, scores in (("Blocks", "KL without it", self.blocks), ("Experts", "saliency", self.experts)):
            if ranked := sorted(scores, key=scores.__getitem__):
                facts.append((f"{kind} that matter least", some((f"{x} ({scores[x]:.2g})" for x in ranked), 5)))
                tables.append(Table(kind, ["name", figure], list(scores.items())))
        return Summary(f"The blocks and experts of {self.model}", facts, tables=tables)


def importance(model: Any, *, on_event: Listener | None = None, **keywords: Any) -> Importance:
    """Measure how much each block and expert matters, one block at a time. `keywords` are those of `sensitivity`."""
    options = weighing_options(keywords)
    info = open_model_info(with_base(model, options.base_model), options.revision, options.trust_remote_code)
    plan = sensitivity_plan(info, options)
    assert plan.samples
    with listening(on_event) as listener, Reporter(listener, options.device) as reporter, working(options.device):
        reporter.deliver(plan.samples.notices)
        samples = plan.samples.calibration
        runner, blocks = runner_for(info.skeleton, options.device, samples), dict[str, float]()
        reporter.progress("weigh", 0, len(info.blocks))
        if not runner.passes_values:
            choices = [{index} for index in range(len(info.blocks))]
            blocks = dict(zip(info.blocks, damage_without(runner, samples, choices, reporter.tick), strict=True))
        has_experts = any(experts_in(info.skeleton, block) for block in info.blocks)
        return Importance(
            info.skeleton.checkpoint.name, blocks, _saliencies(plan, runner, reporter) if has_experts else {}
        )


def _saliencies(plan: Plan, runner: SequentialRunner, reporter: Reporter) -> dict[str, float]:
    scores, needs = dict[str, float](), plan.forecast
    rows = plan.samples.calibration if plan.samples else ()
    with scratch_folder("importance") as folder:
        cache = ActivationCache(folder, needs.activations_on_device, needs.activations_in_ram)
        stream = ActivationStream(runner, replace(plan, calibration_rows=rows).batches(), cache, in_place=True)
        for index, block in enumerate(plan.blocks):
            reporter.progress("weigh", index, len(plan.blocks), block)
            with runner.module_loader.loaded(block), ExitStack() as watched:
                experts = experts_in(plan.skeleton, block).items()
                totals = {name: watched.enter_context(saliency_of(each, runner.device)) for name, each in experts}
                for _ in stream.through(index, keep=True):
                    reporter.tick()
            stream.move_on(deletes_files=True)
            scores |= {f"{name}.{x}": score for name in totals for x, score in enumerate(totals[name][0].tolist())}
    return scores
