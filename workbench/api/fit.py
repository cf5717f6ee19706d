"""The recipe that loses least within a size."""

import warnings
from collections.abc import Collection, Mapping
from dataclasses import fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from torch import nn

from workbench.budget.search import Curve, Fit, budget_of, require_effort
from workbench.budget.search_space import Eligible, Menu, candidates_for
from workbench.budget.sensitivity import Estimates, Weighing, weighing_plan
from workbench.data.options import DataOptions
from workbench.data.report import DataReport
from workbench.display import Summarised, Summary
from workbench.engine.events import Listener
from workbench.engine.reporter import Reporter, listening
from workbench.engine.run import working
from workbench.errors import Notice, WorkbenchError, WorkbenchWarning, some
from workbench.planning.estimate import require_memory
from workbench.planning.model_info import ModelInfo, inspect, open_model_info
from workbench.planning.options import Options, parse_options
from workbench.planning.plan import Plan
from workbench.recipe.recipe import Recipe
from workbench.recipe.schemes import Effort
from workbench.storage.cache import digest, library_versions, recall, remember, weights_identity
from workbench.storage.runs import scratch_folder
from workbench.units import format_size

if TYPE_CHECKING:
    import pandas

_SHOWN_SCHEME_BITS = 4


class Sensitivity(Summarised):
    """What each scheme, on each layer alone, is predicted to add to a model's KL."""

    def __init__(self, info: ModelInfo, estimates: Estimates, data: DataReport) -> None:
        self.info, self.estimates, self.data = info, estimates, data
        eligible = Eligible.of(info)
        layers = [layer for layer in (*eligible.inside, *eligible.outside) if layer.role != "expert"]
        self.unweighed = [layer.name for layer in layers if layer.name not in estimates]
        """Layers that the text never reached. A fit leaves them as they are."""
        self._curves: dict[object, Curve] = {}

    @cached_property
    def layers(self) -> "pandas.DataFrame":
        """A row for each layer, and a column for each scheme."""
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
        if (key := repr((runtime, widths, quantize_table, effort))) not in self._curves:
            menu = Menu(self.info, runtime, widths, quantize_table, self.unweighed)
            self._curves[key] = Curve(menu, self.estimates, effort)
        return self._curves[key]

    def summary(self) -> Summary:
        scheme = f"int{_SHOWN_SCHEME_BITS} channel"
        kl = {name: found[scheme] for name, found in self.estimates.items()}
        facts = [(name, f"KL {kl[name]:.3g} as {scheme}") for name in sorted(kl, key=kl.__getitem__, reverse=True)[:5]]
        notices = [Notice("note", f"Text never reaches {some(self.unweighed)}, so a fit leaves them as they are.")]
        title = f"The most sensitive of {len(kl)} layers in {self.info.skeleton.checkpoint.name}"
        return Summary(title, [*facts, ("Calibration", self.data.line())], notices if self.unweighed else ())


def sensitivity(model: Any, *, cache: bool = True, on_event: Listener | None = None, **keywords: Any) -> Sensitivity:
    """Weigh each layer of a Hub id, a folder or a loaded model, which is streamed and never changed.

    The result is cached by the weights and the calibration data; `cache=False` neither reads nor writes that.
    `keywords` are those of `oneshot` for the data, and `device`, `max_memory`, `revision` and `trust_remote_code`.
    """
    options = _options(keywords)
    info = open_model_info(model, options.revision, options.trust_remote_code)
    eligible = Eligible.of(info)
    plan = weighing_plan(info, eligible, options)
    assert plan.rows
    checkpoint = info.skeleton.checkpoint
    weights = weights_identity(checkpoint, in_files=not isinstance(model, nn.Module))
    name = f"sensitivity-{digest([weights, checkpoint.config, plan.rows.report.fingerprint, library_versions()])}"
    if not cache or not _is_whole(estimates := recall(name), info):
        estimates = _weigh(plan, eligible, on_event)
        if cache:
            remember(name, estimates)
    return Sensitivity(info, estimates, plan.rows.report)


def fit(
    model: Any,
    size: int | str | None = None,
    *,
    bits: float | None = None,
    runtime: str = "vllm",
    widths: Collection[int] | None = None,
    quantize_table: bool = True,
    effort: Effort = "best",
    **keywords: Any,
) -> Recipe:
    """The recipe that loses least within a budget. Run it with `oneshot`, on the same calibration data.

    Args:
        model: a Hub id, a folder, a loaded model, or what `sensitivity` returns.
        size: the most that the weight files may take, such as "4GB".
        bits: or else the most for each weight that the runtime may quantize, on average and with the scales.
        runtime: what must load the result: "vllm", "transformers", or "workbench" for `wb.load` and `wb.decompress`.
        widths: the only bits that a layer may get, such as [4, 8].
        quantize_table: False leaves the embedding table as it is, even where the runtime would load it quantized.
        effort: that of the recipe's GPTQ. "default" runs several times as fast, and loses more.
        keywords: those of `sensitivity`.
    """
    choices: dict[str, Any] = {"runtime": runtime, "widths": widths, "quantize_table": quantize_table, "effort": effort}
    return best_fit(model, size, bits=bits, **choices, **keywords).recipe


def best_fit(
    model: Any,
    size: int | str | None = None,
    *,
    bits: float | None = None,
    runtime: str = "vllm",
    widths: Collection[int] | None = None,
    quantize_table: bool = True,
    effort: Effort = "best",
    **keywords: Any,
) -> Fit:
    require_effort(effort)
    if not isinstance(model, Sensitivity):
        # From the shapes alone, before anything is downloaded or weighed.
        info = inspect(model, **{key: keywords[key] for key in ("revision", "trust_remote_code") if key in keywords})
        budget_of(Menu(info, runtime, widths, quantize_table), size, bits)
        model = sensitivity(model, **keywords)
    elif keywords:
        raise WorkbenchError(f"{some(keywords)} cannot change a Sensitivity. Pass the model itself, or leave them out.")
    curve = model.curve(runtime, widths=widths, quantize_table=quantize_table, effort=effort)
    if budget_of(curve.menu, size, bits) >= curve.menu.dense_bytes:
        message = f"The model fits as it is, at {format_size(curve.menu.dense_bytes)}. This recipe changes the least."
        warnings.warn(message, WorkbenchWarning, stacklevel=3)
    return curve.at(size, bits=bits)


def weighing_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a run's that `sensitivity` takes too."""
    known = {"device", "max_memory", "revision", "trust_remote_code", *(each.name for each in fields(DataOptions))}
    return {key: value for key, value in keywords.items() if key in known}


def _options(keywords: Mapping[str, Any]) -> Options:
    options = parse_options({**keywords, "evaluate": False, "distributed": False})
    if misplaced := [key for key in keywords if key not in weighing_keywords(keywords)]:
        raise WorkbenchError(f"{some(misplaced)} cannot change a fit. Give that to the call that runs its recipe.")
    if len(options.devices) > 1:
        warnings.warn(f"The layers are weighed on {options.device} alone.", WorkbenchWarning, stacklevel=3)
    return replace(options, devices=options.devices[:1])


def _weigh(plan: Plan, eligible: Eligible, on_event: Listener | None) -> Estimates:
    assert plan.rows
    require_memory(plan.forecast, plan.options)
    with (
        listening(on_event) as listener,
        Reporter(listener, plan.options.device) as reporter,
        working(plan.options.device),
        scratch_folder("weighing") as folder,
    ):
        for notice in plan.rows.notices:
            reporter.notice(notice)
        return Weighing(plan, eligible, folder, reporter).run()


def _is_whole(estimates: Any, info: ModelInfo) -> bool:
    """Whether something from the cache is what `Weighing` gives."""
    labels = {layer.name: {x.label for x in candidates_for(layer)} for layer in info.layers}
    return (
        bool(estimates)
        and isinstance(estimates, dict)
        and all(
            isinstance(found, dict)
            and found.keys() == labels.get(name)
            and all(type(x) is float and 0 <= x < 1e30 for x in found.values())
            for name, found in estimates.items()
        )
    )
