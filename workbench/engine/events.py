"""What a run reports while it works. Events are plain data: views draw them, and the run record keeps them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from workbench.errors import Notice

Phase = Literal["prepare", "cut", "weigh", "compress", "train", "save", "verify", "evaluate"]


@dataclass(frozen=True)
class Progress:
    """`done` of the phase's `total` units are finished, and work on `detail` (a block's name) begins."""

    phase: Phase
    done: int
    total: int
    detail: str
    seconds: float
    """The time since the call began."""


@dataclass(frozen=True)
class Planned:
    """What the run's plan expects. It comes once, before any block, and only to the listener that feeds the plots."""

    blocks: int
    peak_bytes: int
    peak_device_bytes: int | None


@dataclass(frozen=True)
class MemorySample:
    ram_bytes: int
    device_bytes: int | None
    """None when the run is on the CPU."""
    seconds: float


@dataclass(frozen=True)
class LayerResult:
    """What was really done to one layer."""

    name: str
    block: int | None
    method: str
    """The steps that ran, in order, such as "sparsegpt+gptq"."""
    scheme: str | None
    bits: int
    sparsity: float
    """The share of the saved weights that are zero, whether by pruning or by rounding."""
    error: float
    """The size of the change in the layer's output, relative to that output; of its weights if `tokens` is 0."""
    tokens: int
    """Calibration tokens that the layer saw."""
    dampening: float | None
    note: str
    """Empty unless the layer got something other than what was planned."""
    routed_tokens: int | None = None
    """For an expert's layer, the calibration tokens that the router sent to that expert."""


@dataclass(frozen=True)
class LayerPortrait:
    """A look at the weights of a finished layer. It comes before that layer's LayerResult, and is not recorded."""

    name: str
    limit: float
    """The histograms' bins run evenly from -limit to limit. The outer two also count what lies beyond."""
    before: tuple[int, ...]
    after: tuple[int, ...]
    mask: tuple[str, ...]
    """The first outputs (rows) by the first inputs, with "0" for a weight that is zero and "1" for any other."""


@dataclass(frozen=True)
class ResumePoint:
    """If the run ends early now, the same call goes on after `done` of `total` units, from what `folder` holds."""

    folder: str
    done: int
    total: int
    unit: str = "blocks"
    earlier_seconds: float = 0.0
    """The time that the attempts before this call took, if it has resumed them."""


@dataclass(frozen=True)
class StageStart:
    """In a recipe that trains, the stage `number`, from 0, begins. Its phases follow."""

    name: str
    number: int
    total: int
    trains: bool


@dataclass(frozen=True)
class TrainingPoint:
    """The losses of a training after `step` steps. Block by block, the steps of all the blocks so far count."""

    step: int
    loss: float | None
    """The training loss on that step's samples."""
    held_out_loss: float | None = None
    """The cross-entropy on held-out text, in nats for each token. This and `kl` are measured only now and then."""
    kl: float | None = None
    """The KL divergence from the teacher, on the same text."""
    stage: str = ""


Event = (
    Progress | Planned | MemorySample | LayerResult | LayerPortrait | ResumePoint | StageStart | TrainingPoint | Notice
)
Listener = Callable[[Event], None]
