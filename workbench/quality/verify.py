"""Checking a saved checkpoint, ours or anyone's."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from workbench.checkpoint.bitmask import bitmask_layers
from workbench.checkpoint.config import TIES, Config, is_tied
from workbench.checkpoint.consistency import bitmask_problems, file_problems, quantization_problems, tie_problems
from workbench.checkpoint.dense import QuantizedLayer, dense_tensors, quantization_config, quantized_layers
from workbench.checkpoint.finite import require_all_finite
from workbench.checkpoint.lazy import Tensors
from workbench.checkpoint.source import Checkpoint, as_path, open_checkpoint
from workbench.checkpoint.targets import is_table
from workbench.display import Summarised, Summary, Table
from workbench.errors import CheckpointError, ModelError, Notice, some
from workbench.quality.hash_checks import changed_files
from workbench.quality.sparsity_checks import config_claims, record_claims, sparsity_problems
from workbench.units import counted, format_size

_SHOWN = 10
_MOST_READERS = 8


@dataclass(repr=False)
class Verification(Summarised):
    """True if the checkpoint has no problem. `notices` say what was not checked, and what is odd but sound."""

    name: str
    problems: list[str] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)
    contents: str = "unreadable"

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def require(self) -> None:
        """Raise CheckpointError if there is a problem."""
        if self.problems:
            raise CheckpointError("\n  ".join([f"{self.name} did not pass verification:", *self._first_problems()]))

    def summary(self) -> Summary:
        count = len(self.problems)
        verdict = counted(count, "problem") if count else "OK"
        facts = [("Contents", self.contents), *(("Problem", problem) for problem in self._first_problems())]
        tables = [Table("Problems", ["problem"], [[problem] for problem in self.problems])] if count > _SHOWN else []
        return Summary(f"{self.name}: {verdict}", facts, self.notices, tables)

    def _first_problems(self) -> list[str]:
        more = len(self.problems) - _SHOWN
        return self.problems[:_SHOWN] + [f"and {more} more"] * (more > 0)


def verify(folder: str | os.PathLike[str], *, architecture: bool = True, values: bool = True) -> Verification:
    """Check the index against the shards, the config against the tensors, ties, values, sparsity and hashes.

    `architecture=False` skips the check against the model class, which imports transformers. `values=False` skips
    the checks that read weights. A folder that does not exist raises CheckpointError.
    """
    fetched = None if os.path.isdir(as_path(folder)) else open_checkpoint(folder)  # noqa: PTH112 (It never raises.)
    result = Verification(os.fspath(folder))
    with _collected(result):
        _check(checkpoint := fetched or open_checkpoint(folder), result, architecture, values)
        assert checkpoint.folder
        problems, notices = changed_files(checkpoint.folder, weights=values)
        result.problems += problems
        result.notices += notices
    result.problems = list(dict.fromkeys(result.problems))
    return result


@contextmanager
def _collected(result: Verification) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        result.problems.append(str(error))


def _check(checkpoint: Checkpoint, result: Verification, architecture: bool, values: bool) -> None:
    tensors, folder = checkpoint.tensors, checkpoint.folder
    assert folder is not None
    result.contents = f"{len(tensors)} tensors, {format_size(sum(tensor.nbytes for tensor in tensors.values()))}"
    result.problems += file_problems(folder, tensors)
    if values:
        _read_all(tensors, result)
    quantization = quantization_config(checkpoint.config) or {"config_groups": {}}
    sparsity = quantization.get("sparsity_config") or {}
    layers, weights = quantized_layers(checkpoint), dense_tensors(checkpoint)
    result.problems += [*quantization_problems(tensors, quantization, layers), *bitmask_problems(tensors, sparsity)]

    matrices = [name.removesuffix(".weight") for name, tensor in weights.items() if _is_matrix(name, tensor.shape)]
    ties = _likely_ties(checkpoint.config, weights)
    if TIES in checkpoint.config:
        _check_plain_module(checkpoint.config[TIES], weights, result)
    elif architecture:
        with _collected(result):
            matrices, ties = _check_class(checkpoint, quantization, layers, result) or (matrices, ties)
    if values:
        # Bitmasks and column orders are held against their values only as they are decoded.
        decoded = [*bitmask_layers(tensors), *(key for key in layers if "weight_g_idx" in layers[key].parts)]
        _read_all({name: weights[name] for key in decoded if (name := f"{key}.weight") in weights}, result)
        result.problems += tie_problems(weights, ties)
        by_any_name = {key: weights[origin] for key, origin in ties.items()} | weights
        for claim in (*config_claims(sparsity, matrices), *record_claims(folder)):
            with _collected(result):
                result.problems += sparsity_problems(by_any_name, claim)


def _read_all(tensors: Tensors, result: Verification) -> None:
    pool = ThreadPoolExecutor(min(torch.get_num_threads(), _MOST_READERS))
    try:
        for read in [pool.submit(require_all_finite, name, tensor) for name, tensor in tensors.items()]:
            with _collected(result):
                read.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _is_matrix(name: str, shape: tuple[int, ...]) -> bool:
    return name.endswith(".weight") and len(shape) == 2


def _likely_ties(config: Config, weights: Tensors) -> dict[str, str]:
    """Without the model class, a tie is known only where there is one table that the head could share."""
    tables = [name for name in weights if is_table(name.removesuffix(".weight"))]
    return {"lm_head.weight": tables[0]} if is_tied(config) and len(tables) == 1 else {}


def _check_plain_module(ties: object, weights: Tensors, result: Verification) -> None:
    result.notices.append(Notice("note", "These are a plain module's weights, so there is no class to check them by."))
    if not isinstance(ties, dict):
        result.problems.append(f"{TIES} in config.json is malformed.")
    elif lost := [str(origin) for origin in ties.values() if str(origin) not in weights]:
        result.problems.append(f"config.json ties other tensors to {some(lost)}, which the files lack.")


def _check_class(
    checkpoint: Checkpoint, quantization: Config, layers: dict[str, QuantizedLayer], result: Verification
) -> tuple[list[str], dict[str, str]] | None:
    """The keys of the class's matrices, and its ties; None if the class cannot be built."""
    if not checkpoint.config:
        raise CheckpointError("config.json is missing, so transformers cannot load these weights.")
    from workbench.models.skeleton import build_skeleton
    from workbench.quality.class_checks import class_notices, matrix_modules, target_problems

    try:
        skeleton = build_skeleton(checkpoint, trust_remote_code=False)
    except ModelError as error:
        result.notices.append(Notice("warning", f"The tensors were not checked against the model class. {error}"))
        return None
    result.problems += target_problems(skeleton, quantization, layers)
    result.notices += class_notices(skeleton, quantization, layers)
    return [key for key in matrix_modules(skeleton) if f"{key}.weight" in skeleton.weights], skeleton.ties
