"""The steps that set weights to zero, and keep them so."""

import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

from workbench.recipe.explain import KeyProblem, shown
from workbench.recipe.matching import Pattern, Patterns
from workbench.recipe.modifiers import Fraction, Modifier, TimedModifier
from workbench.recipe.schemes import (
    Effort,
    Settings,
)


def _mask_structure(value: Any) -> str:
    if isinstance(value, int) and 0 < value // 60 < value % 60:
        raise ValueError(f"{value} is what other YAML readers make of an unquoted {value // 60}:{value % 60}; quote it")
    text = str(value).replace(" ", "").lower()
    if text in ("unstructured", "0:0"):
        return "0:0"
    match = re.fullmatch(r"(\d{1,3}):(\d{1,3})", text)
    if not match or not 0 < int(match[1]) < int(match[2]):
        raise ValueError(f"{shown(value)} is not 'unstructured', or N:M with N below M, as in '2:4'")
    return f"{int(match[1])}:{int(match[2])}"


class PruningModifier(Modifier):
    """The settings of every step that sets weights to zero."""

    family = "pruning"
    starting_settings: ClassVar[dict[str, Any]] = {"sparsity": 0.5}

    targets: Patterns | None = Field(default=None, examples=[["Linear"]])
    """The layers to prune: class names, module names, block names or `re:` patterns. Left out, all in the blocks."""
    sparsity: Fraction | tuple[Fraction, ...] | dict[Pattern, Fraction] | None = Field(default=None, examples=[0.5])
    """The share of zeros: one number, one per target or block, or a map from layer patterns to numbers."""
    mask_structure: Annotated[str, BeforeValidator(_mask_structure)] = Field(default="0:0", examples=["2:4", "4:8"])
    """'N:M' puts N zeros in every M neighbouring weights; '0:0' puts them anywhere."""
    effort: Effort = Field(default="default", examples=["best"])
    """'best' loses least, and takes several times as long. It fits the remaining weights to the original model's
    outputs, which needs calibration data. SparseGPT then chooses its mask by ADMM; 'fast' reads fewer rows."""
    preserve_sparsity_mask: bool = True
    """Keep the zeros that the source checkpoint has, and add to them."""

    @model_validator(mode="before")
    @classmethod
    def _join_n_and_m(cls, settings: dict[str, Any]) -> dict[str, Any]:
        settings = dict(settings)
        if "prunen" in settings or "prunem" in settings:
            if "mask_structure" in settings:
                message = "'prunen' and 'prunem' are the old spelling of 'mask_structure'; keep one of them"
                raise KeyProblem("mask_structure", message)
            settings["mask_structure"] = f"{settings.pop('prunen', 0)}:{settings.pop('prunem', 0)}"
        return settings

    @model_validator(mode="after")
    def _has_amount(self) -> "PruningModifier":
        if self.pattern is None:
            if self.sparsity in (None, (), {}):
                raise ValueError("say how much to prune: add 'sparsity' (such as 0.5) or 'mask_structure' ('2:4')")
            return self
        share = self.pattern[0] / self.pattern[1]
        if self.sparsity is not None and not (isinstance(self.sparsity, float) and abs(self.sparsity - share) < 0.01):
            raise KeyProblem(
                "sparsity",
                f"mask_structure {self.mask_structure} makes {share:.0%} of the weights zero, but sparsity is "
                f"{self.sparsity}; remove one of them",
            )
        return self

    @property
    def pattern(self) -> tuple[int, int] | None:
        """(zeros, out of every so many), or None for unstructured pruning."""
        zeros, span = map(int, self.mask_structure.split(":"))
        return (zeros, span) if span else None


class SparseGPTModifier(PruningModifier):
    """Prune column by column, and let the remaining weights make up for each loss. Needs calibration data."""

    method = "sparsegpt"

    dampening_frac: float = Field(default=0.01, ge=0, le=1e12)
    """Added to the Hessian's diagonal, as a fraction of its mean. More trusts the calibration data less."""
    block_size: int = Field(default=128, ge=1)
    """Columns whose unstructured mask is chosen together."""
    quantize: bool = False
    """Old recipes: also run GPTQ, with the scheme that a QuantizationModifier before this step declares."""


class WandaPruningModifier(PruningModifier):
    """In each row, drop the weights whose size times their input's size is least. Needs calibration data."""

    method = "wanda"


class SchedulerArgs(Settings):
    exponent: float = Field(default=2.0, gt=0, le=100)
    """Of the two polynomial schedules."""
    steps: tuple[tuple[float, Fraction], ...] = ()
    """For multi_step: pairs of a time and the sparsity from then on."""


class MagnitudePruningModifier(PruningModifier, TimedModifier):
    """Drop each layer's smallest weights. Needs no data. With a schedule, a training drops them little by little."""

    method = "magnitude"
    old_spellings: ClassVar[dict[str, str]] = {"final_sparsity": "sparsity", "update_frequency": "update"}
    without_effect = TimedModifier.without_effect - {"update"} | {"leave_enabled"}

    init_sparsity: Fraction | None = None
    """In a training, the share of zeros at `start`, from where it grows to `sparsity` at `end`."""
    update: float | None = Field(default=None, ge=-1, le=1e8)
    """The time between two changes of the mask. Left out, one step."""
    update_scheduler: Literal["cubic", "linear", "polynomial", "polynomial_decay", "multi_step"] = "cubic"
    """How the share of zeros grows. 'cubic' prunes fast at first, and slowly at the end."""
    scheduler_args: SchedulerArgs | None = None
    """The `exponent` of a polynomial schedule, or the `steps` of multi_step."""
    apply_globally: Literal[False] = False
    """Ranking weights across layers is not available."""

    @model_validator(mode="after")
    def _grows(self) -> "MagnitudePruningModifier":
        steps = self.scheduler_args.steps if self.scheduler_args else ()
        if bool(steps) != (self.update_scheduler == "multi_step"):
            message = "multi_step, and no other schedule, takes scheduler_args: {steps: [[time, sparsity], ...]}"
            raise KeyProblem("update_scheduler", message)
        shares = [self.init_sparsity or 0.0, *(share for _, share in sorted(steps))]
        shares += [self.sparsity] if isinstance(self.sparsity, float) else []
        if shares != sorted(shares):
            raise KeyProblem("init_sparsity", f"pruned weights never come back, so the sparsity cannot go {shares}")
        return self

    @property
    def is_gradual(self) -> bool:
        is_timed = (self.start or 0) > 0 or (self.end or 0) > 0
        return is_timed or self.init_sparsity is not None or self.update_scheduler == "multi_step"


class ConstantPruningModifier(TimedModifier):
    """Keep the zeros that are there through every other step."""

    family = "pruning"
    method = "constant"

    targets: Patterns | None = Field(default=None, examples=[["Linear"]])
    """The layers whose zeros stay. Left out, all in the blocks."""
