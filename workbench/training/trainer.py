"""Training a model that is loaded whole, with its teacher beside it."""

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import distributed, nn
from torch.utils.checkpoint import checkpoint

from workbench.engine.distributed import PATIENCE, ProcessGroup
from workbench.engine.events import TrainingPoint
from workbench.engine.resume import SaveSchedule
from workbench.errors import ModelError, Notice
from workbench.models.devices import compute_dtype
from workbench.models.layers import tower_modules
from workbench.models.skeleton import Skeleton
from workbench.models.weight_loader import ModuleLoader
from workbench.planning.options import Options
from workbench.quality.evaluate import round_activations
from workbench.training.losses import Objective
from workbench.training.plan import precision_of
from workbench.training.state import (
    Classroom,
    Descent,
    Diverged,
    MicroBatch,
    Standing,
    States,
    random_state,
    seeded_state,
    set_random_state,
)

# accelerate would take these to mean that it is one of several processes.
_OF_A_LAUNCHER = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")


@contextmanager
def accelerating(options: Options, world: ProcessGroup, accumulation: int) -> Iterator[Any]:
    """Its processes are the ranks of `world`, each with a whole copy of what is trained."""
    from accelerate import Accelerator, DistributedDataParallelKwargs
    from accelerate.state import AcceleratorState, GradientState, PartialState

    device = options.device
    with ExitStack() as stack:
        stack.enter_context(_replaced(os.environ, _environment(options, world)))
        for kind in (PartialState, AcceleratorState, GradientState):
            stack.enter_context(_replaced(kind._shared_state, {}))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        if world.size > 1 and not distributed.is_initialized():
            backend = distributed.get_default_backend_for_device(device)
            where = {"store": world.new_store(), "rank": world.rank, "world_size": world.size}
            distributed.init_process_group(backend, timeout=PATIENCE, **where)
            stack.callback(distributed.destroy_process_group)
        yield Accelerator(
            cpu=device.type == "cpu",
            mixed_precision=precision_of(options),
            gradient_accumulation_steps=accumulation,
            device_placement=False,
            kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True, broadcast_buffers=False)],
        )


def _environment(options: Options, world: ProcessGroup) -> dict[str, str]:
    found = {
        name: value
        for name, value in os.environ.items()
        if name not in _OF_A_LAUNCHER and not name.startswith("ACCELERATE_")
    }
    found["ACCELERATE_TORCH_DEVICE"] = str(options.device)
    if world.size > 1:
        numbers = {"RANK": world.rank, "LOCAL_RANK": options.device.index or 0, "WORLD_SIZE": world.size}
        numbers |= {"LOCAL_WORLD_SIZE": options.ranks_here, "OMP_NUM_THREADS": torch.get_num_threads()}
        found |= {name: str(number) for name, number in numbers.items()}
    if len(options.devices) > 1:  # Our own ranks are all on this machine.
        loopback = "lo" if os.uname().sysname == "Linux" else "lo0"
        found |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    return found


@contextmanager
def _replaced(held: Any, entries: Mapping[str, Any]) -> Iterator[None]:
    def put(wanted: Mapping[str, Any]) -> None:
        for key in held.keys() - wanted.keys():
            del held[key]
        held.update(wanted)

    before = dict(held)
    put(entries)
    try:
        yield
    finally:
        put(before)


_TOKENS_FOR_EACH_MEASURED = 5
_MOST_MEASUREMENTS = 20


class WholeTraining:
    def __init__(self, room: Classroom, accelerator: Any) -> None:
        self._room, self._accelerator, self._lesson, device = room, accelerator, room.lesson, room.device
        model = _loaded(room.plan.skeleton, device, torch.float32)
        taught = room.teacher.open() if room.teacher else None
        teacher = _loaded(taught, device, compute_dtype(device, taught.dtype)) if taught else None
        for block in map(model.get_submodule, room.plan.blocks) if room.plan.options.gradient_checkpointing else ():
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        self._trainables = room.student.trainables()
        self._objective = Objective(model, teacher, room.lesson)
        self._descent = Descent(accelerator, self._objective, self._trainables, room.lesson)
        self._states = States(room.material.folder, room.world)
        self._saved_best, self._save_schedule = 0, SaveSchedule()

    def run(self, output: Path) -> int | None:
        """Train, and write the state that is to be kept. Returns the step at which it diverged, if it did."""
        room, lesson, every, diverged = self._room, self._lesson, self._steps_between_measurements(), None
        for step in range(self._restore(), lesson.steps):
            room.reporter.progress("train", step, lesson.steps)
            room.student.prune(self._trainables, step)
            batches = room.curriculum.micro_batches(room.curriculum.group_at(step))
            try:
                loss = self._descent.step([(x.ids.to(room.device), x.weights.to(room.device), step) for x in batches])
                self._report(step + 1, loss, (step + 1) % every == 0 or step + 1 in (lesson.settled_at, lesson.steps))
            except Diverged:
                diverged = step + 1
                break
            if step + 1 < lesson.steps and self._is_time_to_save(step + 1):
                with self._save_schedule.saving():
                    self._save(step + 1)
        room.reporter.progress("train", lesson.steps, lesson.steps)

        standing = Standing.of(room.reporter.points, lesson)
        if standing.has_worsened and not diverged:
            room.reporter.notice(standing.warning(lesson.settings.keep_best))
        if diverged or (standing.has_worsened and lesson.settings.keep_best):
            self._load_weights(self._states.read(f"best-{standing.best_step}"))
        if room.world.is_main:
            room.reporter.progress("save", 0, 1)
            room.student.write(self._trainables, shards := room.shards(output))
            shards.close()
        return diverged

    def _report(self, done: int, loss: float | None, measures: bool) -> None:
        room = self._room
        if not measures:
            return room.reporter.point(TrainingPoint(done, loss))
        rows, totals = room.material.held_out, torch.zeros(2, device=room.device)
        with self._accelerator.autocast():
            for row in rows[room.world.rank :: room.world.size]:
                totals += self._objective.measure(MicroBatch.of([row], rows), room.device)
        room.world.all_reduce_(totals)
        if not totals.isfinite().all():
            raise Diverged
        held_out_loss, kl = totals.tolist()
        room.reporter.point(TrainingPoint(done, loss, held_out_loss, max(kl, 0.0) if room.teacher else None))
        if done < self._lesson.steps and Standing.of(room.reporter.points, self._lesson).best_step == done:
            self._states.write(f"best-{done}", self._weights())
            self._states.keep_only("latest", f"best-{done}", f"best-{self._saved_best}")
        return None

    def _steps_between_measurements(self) -> int:
        material, lesson = self._room.material, self._lesson
        each_step = lesson.rows_per_step * sum(map(len, material.rows)) / len(material.rows)
        affordable = _TOKENS_FOR_EACH_MEASURED * sum(map(len, material.held_out)) / each_step
        return lesson.settings.eval_steps or math.ceil(max(affordable, lesson.steps / _MOST_MEASUREMENTS))

    def _is_time_to_save(self, done: int) -> bool:
        if every := self._room.plan.options.save_steps:
            return done % every == 0
        return self._room.world.all_gather(self._save_schedule.is_due())[0]

    def _save(self, done: int) -> None:
        room = self._room
        points, luck = [asdict(x) for x in room.reporter.points], room.world.all_gather(random_state(room.device))
        state = {"step": done, "points": points, "random": luck, **self._descent.state(), **self._weights()}
        self._states.write("latest", state)
        self._saved_best = Standing.of(room.reporter.points, self._lesson).best_step
        self._states.keep_only("latest", f"best-{self._saved_best}")
        room.reporter.resume_point(room.material.folder, done, self._lesson.steps, "steps")

    def _restore(self) -> int:
        """Returns how many steps are done."""
        room, state = self._room, self._states.read("latest")
        if state is None:
            set_random_state(seeded_state(self._lesson.seed + 7919 * room.world.rank, room.device), room.device)
            try:
                self._report(0, None, measures=True)
            except Diverged:
                raise ModelError(
                    "Before any training, the model or its teacher gives logits that are not finite. "
                    "Try mixed_precision='no'."
                ) from None
            return 0
        self._load_weights(state)
        self._descent.load(state)
        set_random_state(state["random"][room.world.rank], room.device)
        for point in state["points"]:
            room.reporter.point(TrainingPoint(**point))
        self._saved_best = Standing.of(room.reporter.points, self._lesson).best_step
        room.reporter.notice(Notice("note", f"Resumed after {state['step']:,} of {self._lesson.steps:,} steps."))
        room.reporter.resume_point(room.material.folder, state["step"], self._lesson.steps, "steps")
        return int(state["step"])

    def _weights(self) -> dict[str, Any]:
        return {"weights": {name: trainable.state() for name, trainable in self._trainables.items()}}

    def _load_weights(self, state: dict[str, Any] | None) -> None:
        assert state
        for name, trainable in self._trainables.items():
            trainable.load(state["weights"][name])


def _loaded(skeleton: Skeleton, device: torch.device, dtype: torch.dtype) -> nn.Module:
    """Its language model, with copies of the weights."""
    module_loader, model = ModuleLoader(skeleton, device, dtype), skeleton.model
    towers = tower_modules(model)
    module_loader.fill_all(
        [name for name in skeleton.keys if model.get_submodule(name.rpartition(".")[0]) not in towers]
    )
    round_activations(skeleton)
    return model
