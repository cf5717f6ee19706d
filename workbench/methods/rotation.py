"""Hadamard rotations, which spread a few large channels over all of them.

Liu et al., "SpinQuant" (2024), arXiv:2405.16406. A large one is the Kronecker product of two small ones.
"""

import torch

_INNER = 64


class Rotation:
    """An orthogonal matrix R of `size`. Raises ValueError if no Hadamard matrix of that size is known.

    With a `seed`, channels first get random signs. With `keeps_mean`, a reflection follows that takes a row of ones
    back to itself: only then does the rotation pass through a norm that subtracts the mean.
    """

    def __init__(self, size: int, seed: int | None = None, keeps_mean: bool = False) -> None:
        from compressed_tensors.transform.utils import hadamard

        twos = size & -size
        inner = min(twos if twos == size else max(twos // 4, 1), _INNER)
        outer, generator = size // inner, torch.Generator().manual_seed(seed or 0)
        self.size = size
        self._inner = hadamard.deterministic_hadamard_matrix(inner, torch.float32) / size**0.5
        if twos == size:
            self._outer = hadamard.deterministic_hadamard_matrix(outer, torch.float32)
        else:
            self._outer = hadamard.random_hadamard_matrix(outer, torch.float32, gen=generator)
        self._signs = None if seed is None else torch.randint(2, (size,), generator=generator, device="cpu") * 2.0 - 1
        self._mirror: torch.Tensor | None = None
        if keeps_mean:
            ones = torch.ones(1, size, device="cpu")
            self._mirror = torch.nn.functional.normalize(self(ones) - ones)[0]

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        """Each run of `size` along the last axis of fp32 values on the CPU, times R."""
        runs = values.reshape(-1, self.size)
        runs = runs if self._signs is None else runs * self._signs
        runs = (self._outer.T @ (runs.reshape(len(runs), len(self._outer), -1) @ self._inner)).flatten(1)
        if self._mirror is not None:
            runs.addr_(runs @ self._mirror, self._mirror, alpha=-2)
        return runs.reshape(values.shape)
