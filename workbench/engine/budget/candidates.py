"""The layers that a fit may quantize, and the schemes that it tries on each."""

from dataclasses import dataclass, replace
from functools import cache

from workbench.engine.budget.runtimes import WIDTHS
from workbench.engine.planning import schemes
from workbench.engine.planning.quantization import for_layer
from workbench.engine.planning.steps import LayerPlan, Quantization
from workbench.engine.planning.survey import Survey
from workbench.errors import ModelError
from workbench.models.layers import Layer, tied_layers
from workbench.recipe.schemes import QuantizationArgs, Scheme

_GROUPS = (32, 64, 128)


@dataclass(frozen=True)
class Candidate:
    """Symmetric integer weights, with a scale for each `group` of inputs or, for None, for each output."""

    bits: int
    group: int | None

    @property
    def label(self) -> str:
        return _quantization(self).label

    @property
    def settings(self) -> dict[str, object]:
        """As a recipe writes them."""
        shared = {"strategy": "group", "group_size": self.group} if self.group else {"strategy": "channel"}
        return {"num_bits": self.bits, **shared}


def candidates_for(layer: Layer) -> list[Candidate]:
    groups = [None, *(group for group in reversed(_GROUPS) if layer.columns % group == 0)]
    return [Candidate(bits, group) for bits in WIDTHS for group in groups]


def planned(layer: Layer, candidate: Candidate | None, tied_to: Layer | None = None) -> LayerPlan:
    """As a fitted recipe will resolve for it. None leaves it as it is."""
    plan = LayerPlan(layer, tied_to=tied_to)
    if candidate:
        plan.quantization = replace(for_layer(_quantization(candidate), plan), method="gptq" if plan.reader else "rtn")
    return plan


@dataclass(frozen=True)
class Eligible:
    """Routers, towers, tables of positions and whatever else lies outside the blocks are left as they are."""

    inside: list[Layer]
    table: Layer | None
    head: Layer | None
    is_tied: bool

    @classmethod
    def of(cls, survey: Survey) -> "Eligible":
        skeleton, name = survey.skeleton, survey.skeleton.checkpoint.name
        if "quantization_config" in skeleton.checkpoint.config:
            raise ModelError(f"{name} is quantized already, and would be rounded a second time. Fit its original.")
        tied = tied_layers(skeleton, survey.layers)
        shared = {key for pair in skeleton.ties.items() for key in pair}
        free = [x for x in survey.layers if x in (tied or ()) or f"{x.key}.weight" not in shared]
        inside = [x for x in free if x.block is not None and x.role in ("linear", "expert") and x.columns >= _GROUPS[0]]
        if not inside:
            raise ModelError(
                f"The blocks of {name} have no Linear layers with {_GROUPS[0]} or more inputs to quantize."
            )
        embeddings = skeleton.model.get_input_embeddings()
        table = next((x for x in free if skeleton.model.get_submodule(x.name) is embeddings), None)
        return cls(inside, table, next((x for x in free if x.role == "head"), None), tied is not None)

    @property
    def outside(self) -> list[Layer]:
        """A tied head goes with its table."""
        return list(filter(None, [self.table, None if self.is_tied else self.head]))

    def partner(self, layer: Layer) -> Layer | None:
        return self.head if self.is_tied and layer == self.table else None


@cache
def _quantization(candidate: Candidate) -> Quantization:
    scheme = Scheme(weights=QuantizationArgs.model_validate(candidate.settings))
    return Quantization(0, "gptq", scheme, schemes.stored_scheme(scheme), schemes.label(scheme), candidate.bits < 8)
