"""What each `effort` spends."""

from dataclasses import dataclass

from workbench.recipe.schemes import Effort


@dataclass(frozen=True)
class EffortLevel:
    scale_candidates: int
    block_candidates: int
    """The scales that are tried for each block of GGUF or MLX."""
    descent_passes: int
    """After GPTQ's sweep."""
    refit_steps: int
    """After SparseGPT's."""
    stages: int = 0
    """In how many turns a layer's rows are rounded, with the later ones making up for the earlier (YAQA)."""
    general_share: float = 0.0
    """How much of the calibration may be built-in text."""
    every_token: bool = False
    """Whether GPTQ and ADMM read more tokens than their Hessians need."""
    searches_in_sweep: bool = False
    """Whether GPTQ chooses a group's signed scale only when it gets there, as it does for GGUF's blocks."""
    equalizes: bool = False
    """Whether GPTQ first evens out the layers' columns, unless its step says otherwise."""

    @property
    def follows_original(self) -> bool:
        """Whether layers are fitted to the original model's activations and predictions."""
        return self.stages > 0


EFFORT_LEVELS: dict[Effort, EffortLevel] = {
    "fast": EffortLevel(scale_candidates=8, block_candidates=8, descent_passes=0, refit_steps=0),
    "default": EffortLevel(scale_candidates=16, block_candidates=32, descent_passes=1, refit_steps=6),
    "best": EffortLevel(
        scale_candidates=24, block_candidates=96, descent_passes=1, refit_steps=24, stages=8, general_share=0.125
    ),
    "max": EffortLevel(
        scale_candidates=24,
        block_candidates=96,
        descent_passes=2,
        refit_steps=24,
        stages=24,
        general_share=0.5,
        every_token=True,
        searches_in_sweep=True,
        equalizes=True,
    ),
}

_LONGEST_STRIDE = 4


def sampling_stride(tokens: int, width: int, is_fast: bool) -> int:
    """One in so many of the tokens is enough for a Hessian of `width` inputs. `is_fast` accepts some loss."""
    enough = 5 * width if is_fast else max(10 * width, 8192)
    return min(max(tokens // enough, 1), _LONGEST_STRIDE)
