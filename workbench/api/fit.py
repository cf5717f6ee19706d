"""`wb.sensitivity` and `wb.fit`: how much each layer matters, and the recipe that loses least within a size."""

import warnings
from collections.abc import Collection, Iterator, Mapping
from dataclasses import fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from torch import nn

from workbench.api.fit_cuts import CutSearch
from workbench.budget.block_space import space_for
from workbench.budget.search import Curve, Fit, budget_of, require_effort
from workbench.budget.search_space import EligibleLayers, Estimates, candidates_for
from workbench.budget.sensitivity import SensitivityAnalysis, sensitivity_plan
from workbench.data.options import DataOptions
from workbench.data.report import DataReport
from workbench.display import Summarised, Summary
from workbench.engine.events import Listener
from workbench.engine.reporter import Reporter, listening
from workbench.engine.run import working
from workbench.errors import BudgetError, Notice, WorkbenchError, WorkbenchWarning, some
from workbench.planning.estimate import require_memory
from workbench.planning.model_info import ModelInfo, inspect, open_model_info
from workbench.planning.options import Options, parse_options
from workbench.planning.plan import Plan
from workbench.recipe.recipe import Recipe
from workbench.recipe.schemes import Effort
from workbench.storage.adapter import with_base
from workbench.storage.cache import digest, library_versions, recall, remember, weights_identity
from workbench.storage.runs import scratch_folder
from workbench.units import format_size

if TYPE_CHECKING:
    import pandas

_SUMMARY_SCHEME = "int4 channel"
_OPENING_KEYWORDS = ("revision", "base_model", "trust_remote_code")


class Sensitivity(Summarised):
    """What each scheme, on each layer alone, is predicted to add to a model's KL."""

    def __init__(self, info: ModelInfo, estimates: Estimates, data: DataReport) -> None:
        self.info = info
        self.estimates = estimates
        self.data = data
        eligible = EligibleLayers.of(info)
        layers = [layer for layer in (*eligible.in_blocks, *eligible.outside_blocks) if layer.role != "expert"]
        self.unreached = [layer.name for layer in layers if layer.name not in estimates]
        """The layers that the calibration data never reached. A fit leaves them dense."""
        self._curves: dict[object, Curve] = {}

    @cached_property
    def layers(self) -> "pandas.DataFrame":
        """The predicted KL, with a row for each layer and a column for each scheme."""
        import pandas

        names = [layer.name for layer in self.info.layers if layer.name in self.estimates]
        return pandas.DataFrame([self.estimates[name] for name in names], index=pandas.Index(names, name="name"))

    def curve(
        self,
        runtime: str = "vllm",
        *,
        widths: Collection[int] | None = None,
        quantize_table: bool = True,
        effort: Effort = "best",
    ) -> Curve:
        """The least KL at every size. `curve.at(size)` has the recipe and its predicted KL."""
        require_effort(effort)
        key = repr((runtime, widths, quantize_table, effort))
        if key not in self._curves:
            space = space_for(self.info, runtime, widths, quantize_table, self.unreached)
            self._curves[key] = Curve(space, self.estimates, effort)
        return self._curves[key]

    def summary(self) -> Summary:
        kl = {name: by_scheme[_SUMMARY_SCHEME] for name, by_scheme in self.estimates.items()}
        most_sensitive = sorted(kl, key=kl.__getitem__, reverse=True)[:5]
        facts = [
            (name, f"{self.info.skeleton.task.damage} {kl[name]:.3g} as {_SUMMARY_SCHEME}") for name in most_sensitive
        ]
        notices = [Notice("note", f"Text never reaches {some(self.unreached)}, so a fit leaves them as they are.")]
        title = f"The most sensitive of {len(kl)} layers in {self.info.skeleton.checkpoint.name}"
        return Summary(title, [*facts, ("Calibration", self.data.line())], notices if self.unreached else ())


def sensitivity(model: Any, *, cache: bool = True, on_event: Listener | None = None, **keywords: Any) -> Sensitivity:
    """Estimate the sensitivity of each layer of a Hub id, a folder or a loaded model, which is never changed.

    The result is cached by the weights and the calibration data; `cache=False` neither reads nor writes that.
    `keywords` are those of `oneshot` for the data, and `device`, `max_memory`, `revision`, `base_model` and
    `trust_remote_code`.
    """
    options = weighing_options(keywords)
    info = open_model_info(with_base(model, options.base_model), options.revision, options.trust_remote_code)
    plan = sensitivity_plan(info, options)
    assert plan.samples
    checkpoint = info.skeleton.checkpoint
    weights = weights_identity(checkpoint, in_files=not isinstance(model, nn.Module))
    name = f"sensitivity-{digest([weights, checkpoint.config, plan.samples.report.fingerprint, library_versions()])}"
    estimates: Any = recall(name) if cache else None
    if not _are_valid(estimates, info):
        estimates = _analyse(plan, info, on_event)
        if cache:
            remember(name, estimates)
    return Sensitivity(info, estimates, plan.samples.report)


def sensitivity_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a run's keywords that `sensitivity` takes too."""
    known = {"device", "max_memory", "cache", *_OPENING_KEYWORDS, *(field.name for field in fields(DataOptions))}
    return {key: value for key, value in keywords.items() if key in known}


def weighing_options(keywords: Mapping[str, Any]) -> Options:
    options = parse_options({**keywords, "evaluate": False, "distributed": False})
    if misplaced := [key for key in keywords if key not in sensitivity_keywords(keywords)]:
        raise WorkbenchError(f"{some(misplaced)} cannot change a fit. Give that to the call that runs its recipe.")
    if len(options.devices) > 1:
        warnings.warn(f"Sensitivity is estimated on {options.device} alone.", WorkbenchWarning, stacklevel=3)
    return replace(options, devices=options.devices[:1])


def _are_valid(estimates: Any, info: ModelInfo) -> bool:
    """Whether what the cache returned has a sane KL for every candidate of each layer that it lists."""
    if not estimates or not isinstance(estimates, dict):
        return False
    labels = {layer.name: {candidate.label for candidate in candidates_for(layer.columns)} for layer in info.layers}
    return all(
        isinstance(by_scheme, dict)
        and by_scheme.keys() == labels.get(name)
        and all(type(kl) is float and 0 <= kl < 1e30 for kl in by_scheme.values())
        for name, by_scheme in estimates.items()
    )


def _analyse(plan: Plan, info: ModelInfo, on_event: Listener | None) -> Estimates:
    assert plan.samples
    require_memory(plan.forecast, plan.options)
    with (
        listening(on_event) as listener,
        Reporter(listener, plan.options.device) as reporter,
        working(plan.options.device),
        scratch_folder("sensitivity") as folder,
    ):
        for notice in (*info.skeleton.checkpoint.notices, *plan.samples.notices):
            reporter.notice(notice)
        return SensitivityAnalysis(plan, EligibleLayers.of(info), folder, reporter).run()


def fit(
    model: Any,
    size: int | str | None = None,
    *,
    bits: float | None = None,
    memory: int | str | None = None,
    context: int | None = None,
    kv_cache_dtype: str | None = None,
    runtime: str = "vllm",
    widths: Collection[int] | None = None,
    quantize_table: bool = True,
    effort: Effort = "best",
    cuts: bool = False,
    **keywords: Any,
) -> Recipe:
    """The recipe that loses least within a budget. Run it with `oneshot`, on the same calibration data.

    Args:
        model: a Hub id, a folder, a loaded model, or what `sensitivity` returns.
        size: the most that the weight files may take, such as "4GB".
        bits: or else the most for each weight that the runtime may quantize, on average and with the scales.
        memory: or else that of the card which will serve it, such as "24GB". The weights get what is left beside the
            cache of one sequence and the runtime's overhead, as `serving` estimates them.
        context: with `memory`, the tokens of that sequence. By default it is the model's longest.
        kv_cache_dtype: with `memory`, what the runtime will be told to keep its cache in, such as "fp8".
        runtime: what must load the result: "vllm", "sglang", "transformers", "llama.cpp", "mlx", or "workbench" for
            `wb.load` and `wb.decompress`.
        widths: the only bits that a layer may get, such as [4, 8].
        quantize_table: False leaves the embedding as it is, even where the runtime would load it quantized.
        effort: that of the recipe's GPTQ. "default" runs several times as fast, and loses more.
        cuts: also try removing experts, neurons or blocks. The recipe has a cut only if that beats fewer bits, which
            takes a few runs to find out.
        keywords: those of `sensitivity`.
    """
    choices: dict[str, Any] = {"runtime": runtime, "widths": widths, "quantize_table": quantize_table, "effort": effort}
    card: dict[str, Any] = {"memory": memory, "context": context, "kv_cache_dtype": kv_cache_dtype}
    return best_fit(model, size, bits=bits, cuts=cuts, **card, **choices, **keywords).recipe


def best_fit(
    model: Any,
    size: int | str | None = None,
    *,
    bits: float | None = None,
    memory: int | str | None = None,
    context: int | None = None,
    kv_cache_dtype: str | None = None,
    runtime: str = "vllm",
    widths: Collection[int] | None = None,
    quantize_table: bool = True,
    effort: Effort = "best",
    cuts: bool = False,
    **keywords: Any,
) -> Fit:
    """Like `fit`, but returns the predicted size and KL together with the recipe."""
    require_effort(effort)
    budget: dict[str, Any] = {"bits": bits, "memory": memory, "context": context, "kv_cache_dtype": kv_cache_dtype}
    if cuts:
        choices = {"runtime": runtime, "widths": widths, "quantize_table": quantize_table, "effort": effort}
        return _with_cuts(model, budget | {"size": size}, choices, keywords)
    if not isinstance(model, Sensitivity):
        # An impossible budget is refused from the shapes alone, before any weight is downloaded.
        access = {key: keywords[key] for key in _OPENING_KEYWORDS if key in keywords}
        budget_of(space_for(inspect(model, **access), runtime, widths, quantize_table), size, **budget)
        model = sensitivity(model, **keywords)
    elif keywords:
        raise WorkbenchError(f"{some(keywords)} cannot change a Sensitivity. Pass the model itself, or leave them out.")
    curve = model.curve(runtime, widths=widths, quantize_table=quantize_table, effort=effort)
    space = curve.space
    if budget_of(space, size, **budget) >= space.dense_bytes:
        message = f"The model fits as it is, at {format_size(space.dense_bytes)}. This recipe changes the least."
        warnings.warn(message, WorkbenchWarning, stacklevel=3)
    return curve.at(size, **budget)


def _with_cuts(model: Any, budget: dict[str, Any], choices: dict[str, Any], keywords: dict[str, Any]) -> Fit:
    if isinstance(model, Sensitivity) or isinstance(keywords.get("dataset"), Iterator):
        raise WorkbenchError(
            "Trying cuts runs the model on its data several times. Pass the model, and rows that last."
        )
    of_runs = {key: value for key, value in keywords.items() if key not in ("cache", "on_event")}
    options, on_event = weighing_options(of_runs), keywords.get("on_event")
    info = open_model_info(with_base(model, options.base_model), options.revision, options.trust_remote_code)

    def space(shape: ModelInfo) -> Any:
        return space_for(shape, choices["runtime"], choices["widths"], choices["quantize_table"])

    plain, refusal = None, None
    try:
        plain = best_fit(model, **budget, **choices, **keywords)
    except BudgetError as error:
        refusal = error
    if budget["bits"] is not None:  # They are the bits for each of the source's weights.
        budget = budget | {"bits": None, "size": space(info).bytes_at(budget["bits"])}
    of_cuts = {key: value for key, value in of_runs.items() if key not in ("revision", "base_model")}
    search = CutSearch(
        model,
        info,
        choices["runtime"],
        of_runs | {"cache": keywords.get("cache", True)},
        on_event,
        require_room=lambda shape: budget_of(space(shape), **budget),
        fit=lambda folder: best_fit(folder, **budget, **choices, **of_cuts, cache=False, on_event=on_event),
    )
    if found := search.better_than(plain) or plain:
        return found
    assert refusal
    raise BudgetError(
        f"{refusal} Removing up to half of its experts, neurons or blocks is not enough.", refusal.smallest
    )
