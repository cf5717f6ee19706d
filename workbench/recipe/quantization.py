"""The steps that put weights and activations on grids."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, Field, field_validator, model_validator

from workbench.recipe.explain import KeyProblem
from workbench.recipe.matching import Patterns
from workbench.recipe.modifiers import Modifier
from workbench.recipe.schemes import (
    USUAL_SCHEMES,
    ActivationOrder,
    ConfigGroup,
    Effort,
    Observer,
    QuantizationArgs,
    Scheme,
    check_scheme_name,
)

SchemeName = Annotated[str, AfterValidator(check_scheme_name)]


class QuantizingModifier(Modifier):
    """The settings of every step that can carry a quantization scheme."""

    scheme: SchemeName | dict[SchemeName, Patterns] | None = Field(default=None, examples=list(USUAL_SCHEMES))
    """A preset scheme such as W4A16 or FP8_DYNAMIC, whose group size adapts to the model; or presets with targets."""
    config_groups: dict[str, ConfigGroup] | None = None
    """Schemes written out, each with its own targets."""
    targets: Patterns | None = Field(default=None, examples=[["Linear"]])
    """The layers to work on: class names, module names, block names or `re:` patterns. Left out, every Linear."""
    kv_cache_scheme: QuantizationArgs | None = None
    """Calibrate scales for a quantized key-value cache."""
    weight_observer: Observer | None = None
    """How weight scales are chosen, in every scheme of this step."""
    input_observer: Observer | None = None
    """How static input scales are chosen."""
    output_observer: Observer | None = None
    """How static output scales are chosen."""
    signed_scales: bool = True
    """Let scales be negative, so that symmetric weight-only integer grids use every level."""
    keep_tied: bool = False
    """Where a targeted embedding table is the head too, quantize it once for both. If not, they become two tensors."""
    runtime: Literal["transformers", "vllm", "sglang", "workbench"] | None = Field(default=None, examples=["vllm"])
    """The program that must read the output rightly; if not set, stock transformers, even where that costs size."""
    tensor_parallel_size: int | None = Field(default=None, ge=1, le=1024)
    """The ranks among which a server will split the model. A preset's groups then divide each rank's share."""

    @model_validator(mode="before")
    @classmethod
    def _spread_observers(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """Read `observer: {weights: ..., input: ..., output: ...}`, and a bare name as the weights' observer."""
        settings = dict(settings)
        observers = settings.pop("observer", None)
        if observers is None:
            return settings
        keys = {"weights": "weight_observer", "input": "input_observer", "output": "output_observer"}
        for kind, name in (observers if isinstance(observers, dict) else {"weights": observers}).items():
            if kind not in keys or keys[kind] in settings:
                message = f"observer.{kind} is unknown or set twice; the kinds are {', '.join(keys)}"
                raise KeyProblem("observer", message)
            settings[keys[kind]] = name
        return settings

    @field_validator("scheme", mode="before")
    @classmethod
    def _names_presets(cls, scheme: Any) -> Any:
        if isinstance(scheme, dict) and not scheme.keys().isdisjoint(Scheme.model_fields):
            raise ValueError("a scheme written out here is not available; move it to a group under 'config_groups'")
        return scheme

    @model_validator(mode="after")
    def _one_kind_of_scheme(self) -> "QuantizingModifier":
        if self.scheme and self.config_groups:
            raise KeyProblem("scheme", "give either 'scheme' or 'config_groups', not both")
        return self

    @property
    def has_scheme(self) -> bool:
        return bool(self.scheme or self.config_groups)


class QuantizationModifier(QuantizingModifier):
    """Round weights to the nearest grid point. Before a GPTQModifier that has no scheme, only declare that scheme."""

    family = "quantization"
    method = "rtn"
    starting_settings: ClassVar[dict[str, Any]] = {"scheme": "W8A16", "ignore": ["lm_head"]}
    without_effect = Modifier.without_effect | {"actorder"}  # Plain rounding gives the same in any order.

    @model_validator(mode="after")
    def _quantizes_something(self) -> "QuantizationModifier":
        if not self.has_scheme and not self.kv_cache_scheme:
            raise ValueError("there is nothing to quantize; add 'scheme' (such as W4A16) or 'config_groups'")
        return self


class GPTQModifier(QuantizingModifier):
    """Round weights column by column, and let the later columns make up for each error. Needs calibration data."""

    family = "quantization"
    method = "gptq"
    starting_settings: ClassVar[dict[str, Any]] = {"scheme": "W4A16", "ignore": ["lm_head"]}

    effort: Effort = Field(default="default", examples=["best"])
    """'best' loses least, and takes several times as long. Each layer then makes up for those before it, and errors
    count by their effect on the model's predictions. 'fast' reads fewer rows, and skips the polish."""
    dampening_frac: float = Field(default=0.01, ge=0, le=1e12)
    """Added to the Hessian's diagonal, as a fraction of its mean. More trusts the calibration data less."""
    block_size: int = Field(default=128, ge=1)
    """Accepted for llm-compressor's recipes. It does not change the result."""
    actorder: ActivationOrder = "weight"
    """Round the most active inputs first; null rounds from left to right."""
    quantize: Literal[True] = True
    """Kept for old recipes: GPTQ always quantizes."""


class AutoRoundModifier(QuantizingModifier):
    """Tune the rounding and the ranges of a whole block by gradient descent. Needs calibration data, and much time."""

    family = "quantization"
    method = "autoround"
    starting_settings: ClassVar[dict[str, Any]] = {"scheme": "W4A16", "ignore": ["lm_head"]}
    without_effect = Modifier.without_effect | {"enable_torch_compile", "device_ids", "disable_opt_rtn", "actorder"}

    iters: int = Field(default=200, ge=0, le=100_000, examples=[200])
    """Steps of descent for each block."""
    batch_size: int = Field(default=8, ge=1)
    """Calibration rows in each step."""
    lr: float | None = Field(default=None, gt=0, le=1)
    """The size of the first step, from where it falls to zero. Left out, 1 / iters."""

    @model_validator(mode="after")
    def _has_grid(self) -> "AutoRoundModifier":
        if not self.has_scheme:
            raise ValueError("there is no grid to round to; add 'scheme' (such as W4A16) or 'config_groups'")
        return self
