"""Training a model that is loaded whole, with its teacher beside it."""

import math
import pickle
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from workbench.engine.events import TrainingPoint
from workbench.engine.resume import SaveSchedule
from workbench.errors import CheckpointError, ModelError
from workbench.models.attention import efficient_attention
from workbench.models.devices import compute_dtype
from workbench.models.layers import find_blocks, tower_modules
from workbench.models.skeleton import Skeleton
from workbench.models.weight_loader import ModuleLoader
from workbench.quality.evaluate import quantize_activations
from workbench.training.losses import Objective
from workbench.training.optimizer import Diverged, Optimizer
from workbench.training.state import BestMetric, MicroBatch, TrainerState, random_state, seeded_state, set_random_state

_TRAINED_TOKENS_PER_MEASURED = 5
_MAX_MEASUREMENTS = 20
_STATE = "trainer.pt"


class Trainer:
    """Rank 0 saves the latest state and the best weights in its store, and every rank reads them from there."""

    def __init__(self, state: TrainerState) -> None:
        self._state, self._config = state, state.config
        job, device = state.job, state.device
        has_media = any(sample.has_media for sample in (*job.samples, *job.held_out))
        model = _loaded(state.plan.skeleton, device, torch.float32, has_media)
        teacher = None
        if job.teacher:
            skeleton = job.teacher.open()
            teacher = _loaded(skeleton, device, compute_dtype(device, skeleton.dtype), has_media)
        if job.options.gradient_checkpointing:
            for block in map(model.get_submodule, state.plan.blocks):
                block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        self._trainables = state.student.trainables()
        self._objective = Objective(model, teacher, job.config, state.plan.skeleton.task)
        self._optimizer = Optimizer(state.accelerator, self._objective, self._trainables, job.config)
        self._states_folder, self._best_folder = state.world.all_gather((state.store.states, state.store.weights))[0]
        self._save_schedule = SaveSchedule()

    def run(self) -> int | None:
        """Train, and write the weights that are to be kept. Returns the step at which it diverged, if it did."""
        state, config = self._state, self._config
        if state.store.done:
            self._restore()
        else:
            self._begin()
        diverged_at = self._train()
        state.reporter.progress("train", config.steps, config.steps)

        best = BestMetric.of(state.reporter.points, config)
        if best.has_worsened and not diverged_at:
            state.reporter.notice(best.warning(config.settings.keep_best))
        if diverged_at or (best.has_worsened and config.settings.keep_best):
            self._load_weights(_read(self._best_folder / f"{best.best_step}.pt"))
        if state.world.is_main:
            state.reporter.progress("save", 0, 1)
            shards = state.shards(state.job.output)
            state.student.write(self._trainables, shards)
            shards.close()
        return diverged_at

    def _train(self) -> int | None:
        state, config, eval_steps = self._state, self._config, self._eval_steps()
        for step in range(state.store.done, config.steps):
            done = step + 1
            state.reporter.progress("train", step, config.steps)
            state.student.prune(self._trainables, step)
            batches = state.sampler.micro_batches(state.sampler.batch_at(step))
            try:
                loss = self._optimizer.step(
                    [(partial(getattr, x, "samples"), x.weights.to(state.device), step) for x in batches]
                )
                if done % eval_steps == 0 or done in (config.masks_final_at, config.steps):
                    self._evaluate(done, loss)
                else:
                    state.reporter.point(TrainingPoint(done, loss))
            except Diverged:
                return done
            if done < config.steps and self._is_time_to_save(done):
                self._save(done)
        return None

    def _eval_steps(self) -> int:
        job, config = self._state.job, self._config
        tokens_per_step = config.samples_per_step * sum(map(len, job.samples)) / len(job.samples)
        affordable = _TRAINED_TOKENS_PER_MEASURED * sum(map(len, job.held_out)) / tokens_per_step
        return config.settings.eval_steps or math.ceil(max(affordable, config.steps / _MAX_MEASUREMENTS))

    def _evaluate(self, done: int, loss: float | None) -> None:
        """Report the held-out metrics, and save the weights if they are the best so far."""
        state, held_out = self._state, self._state.job.held_out
        totals = torch.zeros(2, device=state.device)
        with state.accelerator.autocast():
            for sample in held_out[state.world.rank :: state.world.size]:
                batch = MicroBatch.of([sample], held_out, state.plan.skeleton.task)
                totals += self._objective.measure(batch, state.device)
        state.world.all_reduce_(totals)
        if not totals.isfinite().all():
            raise Diverged
        held_out_loss, kl = totals.tolist()
        state.reporter.point(TrainingPoint(done, loss, held_out_loss, max(kl, 0.0) if state.job.teacher else None))
        if done < self._config.steps and BestMetric.of(state.reporter.points, self._config).best_step == done:
            if state.world.is_main:
                _write(self._weights(), self._best_folder / f"{done}.pt")
            state.world.all_gather(None)
            self._drop_unneeded_best()

    def _drop_unneeded_best(self) -> None:
        """Keep the best weights so far, and those that were the best at the last save, which a resume would need."""
        state, points = self._state, self._state.reporter.points
        at_last_save = [point for point in points if point.step <= state.store.done]
        needed = {str(BestMetric.of(each, self._config).best_step) for each in (points, at_last_save)}
        for path in state.store.weights.iterdir():
            if path.stem not in needed:
                path.unlink()

    def _is_time_to_save(self, done: int) -> bool:
        if every := self._state.job.options.save_steps:
            return done % every == 0
        return bool(self._state.world.all_gather(self._save_schedule.is_due())[0])

    def _save(self, done: int) -> None:
        state = self._state
        with self._save_schedule.saving():
            random_states = state.world.all_gather(random_state(state.device))
            folder = state.store.new_state(done)
            if state.world.is_main:
                saved = {"weights": self._weights(), "random": random_states, **self._optimizer.state_dict()}
                _write(saved, folder / _STATE)
            state.commit(done, durable=True)
        self._drop_unneeded_best()

    def _begin(self) -> None:
        state = self._state
        set_random_state(seeded_state(self._config.seed + 7919 * state.world.rank, state.device), state.device)
        try:
            self._evaluate(0, None)
        except Diverged:
            raise ModelError(
                "Before any training, the model or its teacher gives logits that are not finite. "
                "Try mixed_precision='no'."
            ) from None

    def _restore(self) -> None:
        state = self._state
        saved = _read(self._states_folder / str(state.store.done) / _STATE)
        self._load_weights(saved["weights"])
        self._optimizer.load_state_dict(saved)
        set_random_state(saved["random"][state.world.rank], state.device)
        state.reporter.restore(state.store, self._config.steps)

    def _weights(self) -> dict[str, Any]:
        return {name: trainable.state() for name, trainable in self._trainables.items()}

    def _load_weights(self, weights: dict[str, Any]) -> None:
        for name, trainable in self._trainables.items():
            trainable.load(weights[name])


def _loaded(skeleton: Skeleton, device: torch.device, dtype: torch.dtype, with_towers: bool) -> nn.Module:
    """The skeleton's model, filled with copies of the weights."""
    model = skeleton.model
    towers = set() if with_towers else tower_modules(model)
    names = [name for name in skeleton.keys if model.get_submodule(name.rpartition(".")[0]) not in towers]
    ModuleLoader(skeleton, device, dtype).fill_all(names)
    quantize_activations(skeleton)
    for block in map(model.get_submodule, find_blocks(model)):
        block.forward = partial(_attending_efficiently, block.forward)
    return model


def _attending_efficiently(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For each block by itself, so that gradient checkpointing repeats it in the same way."""
    hidden = args[0] if args else kwargs.get("hidden_states")
    with efficient_attention(hidden.device, hidden) if isinstance(hidden, torch.Tensor) else nullcontext():
        return forward(*args, **kwargs)


def _write(content: dict[str, Any], path: Path) -> None:
    with path.open("wb") as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:  # This is how torch reports a write that failed.
            raise CheckpointError(f"Cannot write {path}: {error}. Is the disk full?") from error


def _read(path: Path) -> Any:
    """The file is mapped, so what is not used takes no memory."""
    try:
        return torch.load(path, "cpu", weights_only=True, mmap=True)
    except (RuntimeError, OSError, pickle.UnpicklingError) as error:
        raise CheckpointError(f"{path} is damaged. Pass resume=False (--no-resume) to start over.") from error
