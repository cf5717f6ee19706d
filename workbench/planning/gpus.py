"""The generations of NVIDIA's GPUs on which vLLM 0.36 has kernels for a scheme, as read in its source."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

GENERATIONS = ("Turing", "Ampere", "Ada", "Hopper", "Blackwell")
"""Those of compute capability 7.5, 8.0 and 8.6, 8.9, 9.0, and 10 to 12."""


@dataclass(frozen=True)
class Gpus:
    native: tuple[str, ...] = ()
    """The generations that compute every layer as its scheme says."""
    weight_only: tuple[str, ...] = ()
    """Those that keep the weights packed but leave activations in 16 bits, which saves memory and no arithmetic."""


def gpus_for(schemes: Iterable[Any]) -> Gpus:
    """The GPUs that run all these stored schemes."""
    each = [_gpus_for(scheme) for scheme in schemes]
    native = tuple(name for name in GENERATIONS if all(name in gpus.native for gpus in each))
    running = (name for name in GENERATIONS if all(name in gpus.native + gpus.weight_only for gpus in each))
    return Gpus(native, tuple(name for name in running if name not in native))


def _gpus_for(scheme: Any) -> Gpus:
    weights, inputs = scheme.weights, scheme.input_activations
    if weights is None:
        return Gpus()
    if weights.scale_dtype:  # NVFP4 and the MX formats.
        oldest = "Ampere" if (weights.num_bits, weights.group_size) == (4, 32) else "Turing"
        return _falling_back("Blackwell" if inputs else oldest, oldest)
    if inputs is None:
        return Gpus(GENERATIONS)
    if weights.type == "float":
        return _falling_back("Hopper" if weights.strategy == "block" else "Ada", "Turing")
    if inputs.type == "float":
        return Gpus(("Hopper",))
    # CUTLASS has no int8 product for Blackwell, and vLLM chooses it there all the same.
    return Gpus(GENERATIONS if scheme.format == "pack-quantized" else GENERATIONS[:-1])


def _falling_back(oldest_native: str, oldest: str) -> Gpus:
    first, first_native = GENERATIONS.index(oldest), GENERATIONS.index(oldest_native)
    return Gpus(GENERATIONS[first_native:], GENERATIONS[first:first_native])
