"""Running a recipe that trains, stage by stage. Each stage writes a checkpoint, which the next one reads."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import torch
from pydantic import TypeAdapter

from workbench.engine.distributed import ProcessGroup
from workbench.engine.events import LayerResult, StageStart, TrainingPoint
from workbench.engine.ranks import started_group
from workbench.engine.reporter import Reporter
from workbench.engine.resume import Commit, ResumeStore
from workbench.engine.run import Outcome, StageResult, compress, measure, out_of_memory_as, saved_copy, working
from workbench.errors import Notice, RankError
from workbench.models.as_checkpoint import side_files_of
from workbench.models.devices import exact_products
from workbench.models.runner import runner_for
from workbench.models.source import ModelSource
from workbench.planning.model_info import ModelInfo
from workbench.planning.plan import make_plan
from workbench.quality.evaluate import HeldOut
from workbench.recipe.recipe import Recipe
from workbench.recipe.stages import RunStage, is_gradual
from workbench.storage.side_files import side_files, write_files
from workbench.training.blockwise import train_blockwise
from workbench.training.optimizer import accelerating
from workbench.training.plan import TrainingPlan
from workbench.training.state import TrainerState, TrainingJob
from workbench.training.trainer import Trainer

_MONITORED_TOKENS = 1024
"""How much of the held-out text is measured during a training, unless evaluation_tokens is given."""


class StageRunner:
    """Every rank runs the stages. The checkpoint after `n` of them is the state at stop `n` in the store of rank 0."""

    def __init__(
        self,
        plan: TrainingPlan,
        source: ModelSource,
        uncut: ModelSource,
        store: ResumeStore,
        reporter: Reporter,
        world: ProcessGroup,
    ) -> None:
        """`source` is what the first stage starts from: `uncut`, after any cuts."""
        self._plan, self._store, self._reporter, self._world = plan, store, reporter, world
        store.rewind(world, reporter.notice)
        self._checkpoints: Path = world.all_gather(store.states)[0]
        if not all(world.all_gather(self._checkpoints.is_dir())):
            place = self._checkpoints.parents[1]
            raise RankError(f"Some rank cannot see {place}. To train on several machines, use a common disk.")
        self._source = self._readable(source, "model")
        teacher = plan.teacher.source or uncut
        self._teacher = self._source if teacher is source else self._readable(teacher, "teacher")
        self._stage_options = replace(
            plan.options,
            evaluate=False,
            tasks=None,
            save_compressed=True,
            sparse_format=None,
            runtime=plan.readers.chosen_for,
            teacher=None,
        )

    def run(self) -> Outcome:
        """Stops after the last stage, or after one that diverges."""
        plan, reporter = self._plan, self._reporter
        results: list[StageResult] = []
        layers: dict[str, LayerResult] = {}
        history: list[TrainingPoint] = []
        diverged_at = None
        for number, stage in enumerate(plan.stages):
            reporter.start_stage(StageStart(stage.name, number, len(plan.stages), stage.trains), self._store.folder)
            if number < self._store.done:
                result = self._restore(number)
            else:
                diverged_at = self._run_stage(number)
                result = StageResult(stage.name, plan.describe(stage), reporter.spent.stage_seconds[stage.name], None)
                if diverged_at is None:
                    self._commit(number, result)
            results.append(self._with_quality(number, result))
            layers |= {layer.name: _merged(layers.get(layer.name), layer) for layer in reporter.layers}
            history += reporter.points
            if diverged_at is not None:
                break
        return Outcome(
            weights=self._checkpoints / str(len(results)),
            layers=[layers[name] for name in plan.steps.layers if name in layers],
            stages=results,
            history=history,
            diverged_at=diverged_at,
        )

    def _run_stage(self, number: int) -> int | None:
        """Write the stage's checkpoint. Returns the step at which it diverged, if it did."""
        stage, model = self._plan.stages[number], self._model_after(number)
        output = self._store.new_state(number + 1)
        diverged_at = None
        if stage.trains:
            diverged_at = self._train(number, output)
        else:
            self._compress(stage, model, output)
        if self._world.is_main:
            files = side_files_of(model.source) if model.is_loaded else side_files(model.open().checkpoint.folder)
            write_files(output, files)
        return diverged_at

    def _compress(self, stage: RunStage, model: ModelSource, output: Path) -> None:
        info = ModelInfo(model.open(), model.trust_remote_code)
        recipe = self._plan.recipe.part(stage.steps)
        plan = make_plan(info, recipe, self._stage_options, samples=self._plan.calibration)
        store = self._store.for_next_stage(len(plan.blocks), "blocks")
        compress(plan, model, store, self._reporter, self._world)
        store.hand_over(output)

    def _train(self, number: int, output: Path) -> int | None:
        plan = self._plan
        stage = plan.stages[number]
        config = plan.configs[stage]
        assert plan.samples
        held_out = plan.samples.held_out
        if plan.options.data.evaluation_tokens is None:
            ends = torch.tensor([len(sample) for sample in held_out]).cumsum(0)
            held_out = held_out[: 1 + int((ends < _MONITORED_TOKENS).sum())]
        modifiers = (plan.recipe.modifiers[step] for step in stage.steps)
        follows_one_shot = number > 0 and not plan.stages[number - 1].trains
        job = TrainingJob(
            config=config,
            recipe=Recipe([*(modifier for modifier in modifiers if not is_gradual(modifier)), config.settings]),
            options=self._stage_options,
            samples=plan.samples.calibration,
            held_out=held_out,
            student=self._model_after(number),
            teacher=self._teacher if config.distills or plan.teacher.source else None,
            unrounded=self._model_after(number - 1) if follows_one_shot else self._teacher,
            output=output,
        )
        total, unit = (len(plan.blocks), "blocks") if config.blockwise else (config.steps, "steps")
        return train(job, self._store.for_next_stage(total, unit), self._reporter, self._world)

    def _commit(self, number: int, result: StageResult) -> None:
        store, stages, done = self._store, self._plan.stages, number + 1
        commit = Commit(number, done, done, 1, [], **self._reporter.to_commit(), stage=asdict(result))
        store.commit(commit, durable=True)
        self._world.all_gather(None)
        store.drop_stage()
        # A training looks for unrounded weights in the input of the one-shot stage before it.
        input_is_still_read = not stages[number].trains and done < len(stages)
        store.drop_states_but(done, number if input_is_still_read else done)
        self._reporter.resume_point(store.folder, done, len(stages), "stages")

    def _restore(self, number: int) -> StageResult:
        commit, stages = self._store.entries[number], self._plan.stages
        self._reporter.replay(commit)
        self._reporter.notice(Notice("note", f"Resumed after {stages[number].name}, which was finished."))
        self._reporter.resume_point(self._store.folder, number + 1, len(stages), "stages")
        return TypeAdapter(StageResult).validate_python(commit.stage)

    def _with_quality(self, number: int, result: StageResult) -> StageResult:
        """Measures the stage's checkpoint against the teacher, unless an earlier attempt has, or has deleted it."""
        plan, store, done = self._plan, self._store, number + 1
        if not plan.options.evaluate or not self._world.is_main:
            return replace(result, quality=None)
        if result.quality or not (self._checkpoints / str(done)).exists():
            return result
        assert plan.samples
        with working(plan.options.device):
            held_out = plan.samples.held_out
            teacher = HeldOut.of(runner_for(self._teacher.open(), plan.options.device, held_out), held_out)
        result = replace(result, quality=measure(plan, self._model_after(done).open(), teacher, self._reporter))
        if done == store.done:
            store.commit(replace(store.entries[-1], stage=asdict(result)), durable=True)
        return result

    def _model_after(self, stages: int) -> ModelSource:
        return self._source.of_folder(self._checkpoints / str(stages)) if stages else self._source

    def _readable(self, model: ModelSource, name: str) -> ModelSource:
        """The model in a form that every rank can read."""
        if model.is_loaded and len(self._plan.options.devices) > 1:
            return ModelSource(saved_copy(model.source, self._store, name), None, model.trust_remote_code)
        return model


def _merged(earlier: LayerResult | None, later: LayerResult) -> LayerResult:
    """The layer as the later stage left it, with the methods and the notes of both."""
    if earlier is None:
        return later
    methods = [method for method in later.method.split("+") if method not in ("kept", "constant")]
    note = " ".join(filter(None, [earlier.note, later.note]))
    return replace(later if methods else earlier, method="+".join([earlier.method, *methods]), note=note)


def train(job: TrainingJob, store: ResumeStore, reporter: Reporter, world: ProcessGroup) -> int | None:
    """One rank's part in a training stage. Returns the step at which it diverged, if it did."""
    options, config = job.options, job.config
    with ExitStack() as stack:
        if len(options.devices) > world.size:
            others = [
                partial(_train_other_rank, replace(job, options=theirs), store.for_rank(rank))
                for rank, theirs in options.for_other_ranks().items()
            ]
            world = stack.enter_context(started_group(others))
        stack.enter_context(_training(options.device))
        store.rewind(world, reporter.notice)
        plan = make_plan(ModelInfo(job.student.open()), job.recipe, options, read_data=False)
        accelerator = stack.enter_context(accelerating(options, world, config.micro_batches))
        state = TrainerState(job, plan, accelerator, store, reporter, world)
        diverged_at = train_blockwise(state) if config.blockwise else Trainer(state).run()
        world.all_gather(None)
        return diverged_at


def _train_other_rank(job: TrainingJob, store: ResumeStore, join: Callable[[], ProcessGroup]) -> None:
    with Reporter(None, job.options.device) as reporter:
        train(job, store, reporter, join())


@contextmanager
def _training(device: torch.device) -> Iterator[None]:
    """Gradients are taken only where a step asks for them, and the caller's random state is put back afterwards."""
    message = (
        f"{device} ran out of memory in training. Use shorter or fewer rows at once, gradient_checkpointing=True, "
        "optim='adafactor' or blockwise=True."
    )
    indices = [] if device.type == "cpu" else [device.index or 0]
    with (
        out_of_memory_as(message, device),
        torch.inference_mode(False),
        torch.no_grad(),
        exact_products() if device.type == "cpu" else nullcontext(),
        torch.random.fork_rng(indices, device_type=device.type if indices else "cuda"),
    ):
        yield
