"""The functions with which llm-compressor's scripts set up their ranks and their data."""

import os
import re
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import torch
from torch import distributed

from workbench.errors import DataError, Notice, WorkbenchError, warn
from workbench.planning.options import parse_options

_GROUP_SIZE = "LLMCOMPRESSOR_GPUS_PER_GROUP"


def get_rank_partition(split: str, num_samples: int) -> str:
    """Return the split of the first `num_samples` rows, which is the same on every rank.

    `oneshot` shares the rows out among the ranks itself. It needs `num_calibration_samples` to take them all, and
    since a split's name cannot carry that, a warning says so.
    """
    if not isinstance(split, str) or not re.fullmatch(r"\w[\w.-]*", split):
        raise DataError(f"split={split!r} must be the name of one split, without a slice, such as 'train'.")
    if isinstance(num_samples, bool) or not isinstance(num_samples, Integral) or num_samples < 1:
        raise DataError(f"num_samples={num_samples!r} must be a whole number, 1 or more.")
    message = (
        f"Every rank gets all {num_samples:,} rows, and oneshot shares them out. Make sure that it is passed "
        f"num_calibration_samples={num_samples}: its default depends on the model, and may be fewer."
    )
    warn([Notice("warning", message)])
    return f"{split}[:{num_samples}]"


def get_local_gpu_group_size() -> int:
    """Return the number of GPUs for each rank that LLMCOMPRESSOR_GPUS_PER_GROUP asks for, or 1."""
    size = os.environ.get(_GROUP_SIZE, "1")
    if not size.strip().isdecimal():
        raise WorkbenchError(f"{_GROUP_SIZE}={size!r} is not a whole number. Unset it.")
    return int(size)


def init_gpu_group_dist(gpus_per_group: int | None = None) -> tuple[int, int, int]:
    """Start torch's default process group under a launcher. Returns the rank, the number of ranks and the GPU's index.

    Each rank has the one device on which `oneshot` will run it. Without a GPU, the index is 0.
    """
    size = get_local_gpu_group_size() if gpus_per_group is None else gpus_per_group
    if size != 1:
        raise WorkbenchError(
            f"Groups of {size!r} GPUs are not available, since a rank uses one. Leave out gpus_per_group and "
            f"{_GROUP_SIZE}, and start a rank for each GPU."
        )
    if not distributed.is_initialized() and not {"RANK", "MASTER_ADDR"} <= os.environ.keys():
        raise WorkbenchError("No launcher has started this process. Run the script with torchrun --nproc-per-node=N.")
    device = parse_options({}).device
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not distributed.is_initialized():
        distributed.init_process_group(distributed.get_default_backend_for_device(device))
    return distributed.get_rank(), distributed.get_world_size(), device.index or 0


def fix_batch_if_needed(batch: Mapping[str, Any]) -> dict[str, Any]:
    """Return the row with an `attention_mask` of one 1 or 0 for each token, by which calibration drops the padding.

    A mask with an entry for each pair of tokens, be it boolean or additive, keeps the tokens that any token sees.
    """
    if batch.get("attention_mask") is None:
        return dict(batch)
    if (mask := _stacked(batch["attention_mask"])) is None or mask.dim() < 3:
        return dict(batch)
    is_seen = mask == 0 if mask.float().min() < 0 else mask != 0
    return {**batch, "attention_mask": is_seen.flatten(1, -2).any(1).long().tolist()}


def _stacked(mask: Any) -> torch.Tensor | None:
    """None for the masks of rows of different lengths."""
    try:
        return torch.as_tensor(mask)
    except (ValueError, TypeError):
        return None
