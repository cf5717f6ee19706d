"""Whether a checkpoint's weights are as sparse as its config and its run's record say."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from workbench.checkpoint.config import Config
from workbench.checkpoint.lazy import LazyTensor, Tensors, in_memory
from workbench.checkpoint.names import RECORD
from workbench.checkpoint.reshaped import split_rows
from workbench.checkpoint.side_files import read_json
from workbench.checkpoint.targets import Distance, closest
from workbench.checkpoint.zeros import census
from workbench.errors import CheckpointError

# GPT-2's Conv1D stores its matrix transposed. Other families use these names for a Linear.
_MAYBE_TRANSPOSED = (".c_attn", ".q_attn", ".c_proj", ".c_fc")


@dataclass(frozen=True)
class Claim:
    origin: str
    key: str
    pattern: tuple[int, int] | None
    share: float = 0.0


def config_claims(sparsity: Config, matrices: list[str]) -> Iterator[Claim]:
    """`matrices` are the keys of the layers that a class name among the targets may mean."""
    if pattern := _pattern(sparsity.get("sparsity_structure")):
        for key in matrices:
            targeted, ignored = (closest(key, sparsity.get(part))[0] < Distance.NONE for part in ("targets", "ignore"))
            if targeted and not ignored:
                yield Claim("config.json", key, pattern)


def record_claims(folder: Path) -> list[Claim]:
    if not (folder / RECORD).exists():
        return []
    try:
        layers = (read_json(folder / RECORD).get("plan") or {}).get("layers") or []
        claims = [
            Claim(RECORD, str(f["key"]), _pattern(f.get("pattern")), float(f.get("sparsity") or 0)) for f in layers
        ]
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
        raise CheckpointError(f"{RECORD} has no readable list of layers. Restore it, or delete it.") from None
    return [claim for claim in claims if claim.pattern or claim.share]


def sparsity_problems(weights: Tensors, claim: Claim) -> Iterator[str]:
    expert = _expert(weights, claim.key)
    weight = expert or weights.get(f"{claim.key}.weight")
    if weight is None:
        yield f"{claim.origin} says that {claim.key} is sparse, but there is no such layer."
        return
    found = census(weight, claim.pattern or (1, 1))
    if claim.pattern and not found.has_pattern:
        may_turn = expert or (claim.key.endswith(_MAYBE_TRANSPOSED) and len(weight.shape) == 2)
        if not (may_turn and census(in_memory(weight.read().t()), claim.pattern).has_pattern):
            yield f"{claim.key} breaks the {claim.pattern[0]}:{claim.pattern[1]} pattern that {claim.origin} states."
    size = weight.height * weight.width
    if found.zeros + 1 < claim.share * size:
        yield f"{claim.key} has {found.zeros / size:.2%} of zeros, but {claim.origin} states {claim.share:.2%}."


def _expert(weights: Tensors, key: str) -> LazyTensor | None:
    """The matrix that a key such as `experts.down_proj.3` names in a tensor for all experts."""
    name, _, index = key.rpartition(".")
    stack = weights.get(name) or weights.get(f"{name}.weight")
    if stack and len(stack.shape) == 3 and index.isdecimal() and int(index) < stack.shape[0]:
        return split_rows(stack, stack.shape[0])[int(index)]
    return None


def _pattern(text: object) -> tuple[int, int] | None:
    match = re.fullmatch(r"([1-9]\d{0,5}):([1-9]\d{0,5})", str(text))
    return (int(match[1]), int(match[2])) if match else None
