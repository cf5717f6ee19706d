"""What a cut declares about itself, and what it decides.

Its shape follows from the recipe, so the plan knows it. Which experts, blocks or neurons go is decided block by block
on the calibration samples, and the cut model is a lazy view that reads those decisions.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import nn

from workbench.algorithms.base import Transform
from workbench.errors import ModelError, Notice, some
from workbench.methods.hessian import rough_products
from workbench.models.layers import Layer, find_blocks
from workbench.models.reshaped import deferred, draft_keys
from workbench.models.runner import Batch, SequentialRunner
from workbench.models.skeleton import Skeleton
from workbench.recipe.modifiers import CuttingModifier, Modifier
from workbench.samples import Sample
from workbench.storage.lazy import LazyTensor

C = TypeVar("C", bound=CuttingModifier)

Decision = dict[str, torch.Tensor]
"""By "kept:MODULE", "scores:MODULE", "tokens:MODULE", or "weight:PARAMETER" for values that replace the source's."""
Decisions = Mapping[str, LazyTensor]
"""All that has been decided so far. It grows while a view of it is in use."""
Batches = Callable[[], Iterator[tuple[Batch, torch.Tensor | None]]]
"""Yields the cut model's activations before a block, each with the source's after the blocks that it stands for."""

_LINEAR_TOLERANCE = 0.05


@dataclass(frozen=True)
class CutResult:
    """What a cut does or did. Names are those of the model before it."""

    method: str
    description: str
    removed: list[str] = field(default_factory=list)
    """The blocks or the experts. A plan does not know them yet."""
    scores: dict[str, float] = field(default_factory=dict)
    """How much each block or expert mattered."""


@dataclass(frozen=True, eq=False)
class Cut(Transform[C], ABC):
    """A transform that removes parts of one model. Its methods raise ModelError with the reason why it cannot."""

    source: Skeleton
    names: Callable[[Sequence[str]], list[str]]
    """Returns the modules that patterns name."""

    passes = 2
    """About how often its samples go through the model, for the forecast."""
    follows_source = False
    """Whether it fits the cut model's activations to the source's, which then go through the blocks too."""

    @cached_property
    def blocks(self) -> list[str]:
        return find_blocks(self.source.model)

    def may_change(self, layer: Layer) -> bool:
        return False

    def check(self, recipe: Sequence[Modifier], skeleton: Skeleton, layers: Sequence[Layer]) -> list[Notice]:
        dropped = [key for key in draft_keys(skeleton) if key.endswith("weight")]
        message = f"{some(dropped)} are no part of the model's class and cannot be cut, so they are left out."
        return [Notice("warning", message)] if dropped else []

    def apply(
        self, skeleton: Skeleton, layers: Sequence[Layer], device: torch.device, tell: Callable[[Notice], None]
    ) -> Skeleton:
        """The shape is final, but until something is decided, the parts that stay are arbitrary ones."""
        return self.view({})

    @abstractmethod
    def view(self, decisions: Decisions) -> Skeleton:
        """Returns the cut model."""

    def weighed_layers(self) -> list[str]:
        """The layers for whose inputs it needs "losses:LAYER" among its decisions, from a backward pass."""
        return []

    def survey(self, runner: SequentialRunner, samples: Sequence[Sample], tick: Callable[[], None]) -> Decision:
        """Decides what needs the whole model, before any block. `tick` is called now and then."""
        return {}

    def survey_tokens(self) -> int:
        """How many tokens through the whole model take as long as the survey, for the forecast."""
        return 0

    def spans(self, decisions: Decisions) -> list[range]:
        """For each block of the cut model up to the last that changes, the source's blocks that it stands for."""
        return [range(index, index + 1) for index in range(len(self.blocks))]

    @abstractmethod
    def decide(
        self, runner: SequentialRunner, span: range, batches: Batches, decisions: Decisions, tell: Callable[[str], None]
    ) -> Decision:
        """`runner` has the first block of `span` loaded. `tell` takes a warning."""

    def finish(self, decisions: Decisions) -> None:
        """Is called once all is decided."""

    @abstractmethod
    def result(self, decisions: Decisions) -> CutResult: ...

    @abstractmethod
    def working_bytes(self) -> int:
        """What it holds beside the blocks and the activations, for the forecast."""


@contextmanager
def hooked(
    outputs: Mapping[nn.Module, Callable[[torch.Tensor], Any]] = {},
    inputs: Mapping[nn.Module, Callable[[torch.Tensor], Any]] = {},
) -> Iterator[None]:
    """Each function sees its module's output or first input, and replaces it if it returns anything."""
    with ExitStack() as hooks:
        for module, see in outputs.items():
            hooks.enter_context(module.register_forward_hook(lambda _, __, output, see=see: see(output)))
        for module, see in inputs.items():
            hooks.enter_context(module.register_forward_pre_hook(lambda _, args, see=see: see(args[0])))
        yield


def noise_like(values: torch.Tensor) -> torch.Tensor:
    """It is the same at every call, and on every device."""
    return torch.randn(values.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(values)


def residual_gain(runner: SequentialRunner, index: int, module: nn.Module) -> float | None:
    """The factor by which a loaded block adds this module's output to its own, or None if it does something else."""
    seen, probe = list[torch.Tensor](), runner.probe(index)
    with hooked({module: seen.append}):
        plain = runner.output(index, probe).float()
    if len(seen) != 1 or seen[0].numel() != plain.numel():
        return None
    size, gains = max(float(plain.abs().max()), float(seen[0].abs().max()), 1e-3), []
    for change in (noise_like(seen[0]) * size * factor for factor in (1, 4)):
        with hooked({module: change.add}):
            moved = (runner.output(index, probe).float() - plain).flatten()
        change = change.float().flatten()
        gains.append(float(moved @ change / (change @ change)))
        if not (moved - gains[-1] * change).norm() < _LINEAR_TOLERANCE * moved.norm():
            return None
    return gains[1] if abs(gains[0] - gains[1]) < _LINEAR_TOLERANCE * abs(gains[1]) else None


class Regression:
    """The sums for a least-squares fit from `inputs` to what is still missing from some outputs."""

    def __init__(self, width: int, device: torch.device) -> None:
        self.gram = torch.zeros(width, width, device=device)
        self.products: torch.Tensor | None = None
        """Outputs by inputs. It is None while nothing is missing."""
        self.tokens = 0

    def add(
        self, inputs: torch.Tensor, weights: torch.Tensor | None = None, missing: torch.Tensor | None = None
    ) -> None:
        """Each token counts by the square of its weight."""
        inputs = inputs.reshape(-1, inputs.shape[-1]).float()
        self.tokens += len(inputs) if weights is None else int(weights.count_nonzero())
        weights = torch.ones_like(inputs[:, :1]) if weights is None else weights.reshape(-1, 1).float()
        inputs = inputs * weights
        with rough_products(inputs.device):
            self.gram.addmm_(inputs.T, inputs)
            if missing is not None:
                product = (missing.reshape(len(inputs), -1) * weights).T @ inputs
                self.products = product if self.products is None else self.products.add_(product)

    def add_block(self, inputs: torch.Tensor, output: torch.Tensor, target: torch.Tensor, gain: float) -> None:
        """For a layer that adds to a block's output."""
        target = target.to(output.device).float()
        self.add(inputs, relative_weights(target), (target - output) / gain)


def relative_weights(outputs: torch.Tensor) -> torch.Tensor:
    """For each token. The next norm sees only relative errors, so those count."""
    return 1 / outputs.norm(dim=-1).clamp(min=1e-12)


def kept_of(decisions: Decisions, module: str, count: int) -> torch.Tensor:
    """The indices that stay. Until they are decided, they are the first `count`."""
    return found.read() if (found := decisions.get(f"kept:{module}")) else torch.arange(count, device="cpu")


def refitted(decisions: Decisions, name: str, otherwise: LazyTensor) -> LazyTensor:
    """Returns a parameter that has its fitted values as soon as there are any."""
    return deferred(otherwise, lambda: decisions.get(f"weight:{name}", otherwise))


def refusal(skeleton: Skeleton, reason: object) -> ModelError:
    return ModelError(f"{type(skeleton.model).__name__} cannot be cut so: {reason}.")
