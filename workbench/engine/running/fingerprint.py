"""What makes two runs the same run."""

import hashlib
import json
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import torch

import workbench
from workbench.checkpoint.lazy import Tensors
from workbench.checkpoint.shards import weight_files
from workbench.checkpoint.source import Checkpoint
from workbench.checkpoint.writer import flattened
from workbench.engine.planning.course import Course
from workbench.engine.planning.lesson_cost import precision_of
from workbench.engine.planning.plan import Plan
from workbench.engine.running.team import Team
from workbench.errors import RankError
from workbench.models.devices import compute_dtype

_LIBRARIES = ("torch", "transformers", "compressed-tensors")


def library_versions() -> dict[str, str]:
    return {"workbench": workbench.__version__, **{name: version(name) for name in _LIBRARIES}}


def fingerprint(plan: Plan, team: Team, in_files: bool) -> str:
    """Of everything that decides the output's bytes. `in_files` says that the weights are those of their folder."""
    weights, device = weights_identity(plan.skeleton.checkpoint, in_files), plan.options.device
    arithmetic = [device.type, compute_dtype(device, plan.skeleton.dtype), team.rank, team.size, library_versions()]
    return digest([_work(plan), weights, arithmetic])


def course_fingerprint(course: Course, in_files: bool, teacher: Checkpoint, teacher_in_files: bool) -> str:
    options = course.options
    lessons = [replace(lesson, frozen=frozenset()) for lesson in course.lessons.values()]  # A set has no fixed order.
    rows = [course.calibration and course.calibration.report.fingerprint, options.data.evaluation_tokens]
    held_out = [row.tolist() for row in course.rows.held_out] if course.rows else None
    training = [
        lessons,
        rows,
        held_out,
        options.ranks,
        precision_of(options),
        weights_identity(teacher, teacher_in_files),
    ]
    return digest([fingerprint(course, Team(), in_files), training])


def require_same_work(plan: Plan, team: Team) -> None:
    if team.size == 1:
        return
    own = {**_work(plan), "model": _values(plan.skeleton.checkpoint.tensors, whole=False)}
    first, *others = team.from_all({what: digest(value) for what, value in own.items()})
    for rank, other in enumerate(others, start=1):
        if differing := [what for what in first if first[what] != other[what]]:
            raise RankError(
                f"Rank {rank} differs from rank 0 in its {' and '.join(differing)}. Give every rank the same call and "
                "the same files, or pass distributed=False for separate runs."
            )


def _work(plan: Plan) -> dict[str, object]:
    config = {key: value for key, value in plan.output.config.items() if key != "_name_or_path"}
    return {
        "recipe": [plan.recipe.to_yaml(), plan.options.descent],
        "data": [plan.data and plan.data.fingerprint, plan.options.data.batch_size],
        "output": [config, plan.output.specs, plan.options.max_shard_size],
    }


def weights_identity(checkpoint: Checkpoint, in_files: bool) -> object:
    return _files(checkpoint.folder) if in_files and checkpoint.folder else _values(checkpoint.tensors, whole=True)


def _files(folder: Path) -> list[object]:
    """Hashing them would read them twice. No write, copy or rename leaves all of these as they were."""
    found: list[object] = []
    for path in (folder / name for name in weight_files(folder)):
        real, status = path.resolve(), path.stat()
        is_named_by_hash = path.is_symlink() and real.parent.name == "blobs"
        changes = [] if is_named_by_hash else [status.st_ino, status.st_mtime_ns, status.st_ctime_ns]
        found.append([real.name, status.st_size, *changes])
    return found


def _values(tensors: Tensors, whole: bool) -> str:
    """Without `whole`, of each tensor's first row."""
    found = hashlib.sha256()
    for name, tensor in tensors.items():
        found.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        for rows in () if not tensor.nbytes else tensor.slices() if whole else [tensor.rows(0, 1)]:
            found.update(flattened(rows).view(torch.uint8).numpy().data)
    return found.hexdigest()


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:20]
