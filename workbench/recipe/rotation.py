"""The step that rotates channels."""

from typing import Any, Literal

from pydantic import Field, model_validator

from workbench.recipe.explain import KeyProblem
from workbench.recipe.modifiers import Modifier


class SpinQuantModifier(Modifier):
    """Rotate the hidden states and the attention's values, to spread their outliers. Any reader loads the result."""

    family = "transform"
    method = "spinquant"
    without_effect = Modifier.without_effect | {"precision"}

    rotations: tuple[Literal["R1", "R2"], ...] = Field(default=("R1", "R2"), min_length=1, examples=[["R2"]])
    """R1 turns the hidden states, which gives a tied head a table of its own. R2 turns each head's values."""
    transform_type: Literal["hadamard", "random-hadamard"] = "hadamard"
    """'random-hadamard' first gives the channels random signs, from a fixed seed."""
    transform_block_size: int | None = Field(default=None, ge=2)
    """Turn runs of so many channels, instead of all of them together."""
    ignore: None = None
    """A rotation cannot leave a layer out."""

    @model_validator(mode="before")
    @classmethod
    def _foldable(cls, settings: dict[str, Any]) -> dict[str, Any]:
        settings = dict(settings)
        for key in ("mappings", "norm_mappings"):
            if settings.pop(key, None):
                raise KeyProblem(key, f"{key} is not available: the wiring is found by observing the model; remove it")
        if settings.pop("ignore", None):
            raise KeyProblem("ignore", "a rotation that left a layer out would change the model; remove 'ignore'")
        if isinstance(names := settings.get("rotations"), str | list | tuple):
            names = [str(name).upper() for name in ([names] if isinstance(names, str) else names)]
            if online := sorted({"R3", "R4"}.intersection(names)):
                reason = "cannot be folded into the weights, so it is not available; keep R1 and R2"
                raise KeyProblem("rotations", f"{online[0]} {reason}")
            settings["rotations"] = list(dict.fromkeys(names))
        return settings
