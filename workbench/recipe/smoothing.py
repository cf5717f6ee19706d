"""The steps that move scale between neighbouring layers."""

from typing import Any, Literal

from pydantic import Field, field_validator, model_validator

from workbench.recipe.explain import KeyProblem, shown
from workbench.recipe.matching import Pattern, Patterns
from workbench.recipe.modifiers import Modifier
from workbench.recipe.quantization import QuantizingModifier
from workbench.recipe.schemes import (
    Settings,
)


class Mapping(Settings):
    """A layer whose outputs are scaled down, and the layers whose inputs are scaled up to match."""

    smooth_layer: Pattern
    balance_layers: Patterns

    @model_validator(mode="before")
    @classmethod
    def _from_list(cls, value: Any) -> Any:
        if isinstance(value, list | tuple) and len(value) == 2:
            return {"balance_layers": value[0], "smooth_layer": value[1]}
        if hasattr(value, "smooth_layer"):
            return {"balance_layers": getattr(value, "balance_layers", None), "smooth_layer": value.smooth_layer}
        if isinstance(value, dict):
            # It says where llm-compressor hooks the inputs; we observe the balance layers' own.
            return {key: part for key, part in value.items() if key != "activation_hook_target"}
        return value


class SmoothingModifier(Modifier):
    """The settings of every step that moves scale between neighbouring layers without changing the model's output."""

    family = "smoothing"

    mappings: tuple[Mapping, ...] | None = None
    """What is smoothed into what. Left out, every such pair is found by observing the model."""

    @model_validator(mode="before")
    @classmethod
    def _own_algorithm(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """llm-compressor saves the step's method as `algorithm`."""
        settings = dict(settings)
        algorithm = settings.pop("algorithm", cls.method)
        if str(algorithm).replace("_", "-") != cls.method:
            remedy = "SmoothQuantModifier runs 'smoothquant', and LogarithmicEqualizationModifier 'log_equalization'"
            raise KeyProblem("algorithm", f"algorithm {shown(algorithm)} is not this step's: {remedy}")
        return settings

    @field_validator("mappings")
    @classmethod
    def _not_empty(cls, mappings: tuple[Mapping, ...] | None) -> tuple[Mapping, ...] | None:
        if mappings == ():
            raise ValueError("the list is empty; leave it out to have the mappings found")
        return mappings


class SmoothQuantModifier(SmoothingModifier):
    """Move activation outliers into the weights, so that activations can be quantized. Needs calibration data."""

    method = "smoothquant"

    smoothing_strength: float = Field(default=0.5, ge=0, le=1, examples=[0.7])
    """0 evens out the weights' columns, 1 evens out the activations' channels."""


class LogarithmicEqualizationModifier(SmoothingModifier):
    """Shrink each activation channel's range to its logarithm. Needs calibration data."""

    method = "log-equalization"
    without_effect = Modifier.without_effect | {"smoothing_strength"}


class AWQModifier(SmoothingModifier, QuantizingModifier):
    """Scale up the weights that meet large activations, so that rounding hurts them less. Needs calibration data.

    It uses the scheme of the quantization step that follows. Given a scheme of its own, it also rounds to it.
    """

    method = "awq"
    # Early llm-compressor restated the grid of the step that follows, which is the one that we search against.
    without_effect = Modifier.without_effect.union(
        ["bits", "num_bits", "symmetric", "group_size", "actorder", "max_chunk_memory"]
    )

    duo_scaling: bool | Literal["both"] = True
    """Let the weights' sizes shape the scales, as well as the activations'; 'both' tries each way."""
    n_grid: int = Field(default=20, ge=2, le=200)
    """How many strengths to try."""
