"""The life of every run, one-shot or training, on every rank: plan, resume, work, measure, record, verify, publish."""

import os
import secrets
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import nn

from workbench.api.accuracy import measure_tasks, read_tasks, require_answerable
from workbench.api.load import updated
from workbench.api.record import described_by, write_card, write_record
from workbench.api.result import Result
from workbench.data.encoder import Encoder
from workbench.data.report import DataReport
from workbench.engine.cutting import cut_model
from workbench.engine.distributed import ProcessGroup, launched_group
from workbench.engine.events import Listener, Planned
from workbench.engine.outputs import Inputs, new_gguf_file, new_output
from workbench.engine.reporter import Reporter, listening
from workbench.engine.resume import ResumeStore, fingerprint, open_resume_store, require_same_work
from workbench.engine.run import Outcome, compress, measure, working
from workbench.engine.saving import write_checkpoint
from workbench.errors import Notice, TrainingError, WorkbenchError, warn
from workbench.formats.gguf.format import Gguf
from workbench.models.as_checkpoint import takes_dense_weights
from workbench.models.devices import release_cache
from workbench.models.offload import slots_of, unwrapped
from workbench.models.skeleton import build_skeleton
from workbench.models.source import ModelSource
from workbench.planning.estimate import require_disk, require_memory
from workbench.planning.model_info import ModelInfo
from workbench.planning.options import Options, TrainingOptions, parse_options, parse_training_options
from workbench.planning.plan import Plan, block_format_for, make_plan
from workbench.quality.accuracy import TaskResult
from workbench.quality.continuation import continuation
from workbench.quality.verify import verify
from workbench.recipe.recipe import Recipe
from workbench.recipe.stages import call_for
from workbench.storage.adapter import with_base
from workbench.storage.runs import new_run_folder, remove_written, used_bytes
from workbench.storage.shards import read_weights
from workbench.storage.side_files import GGUF_FILE, RECORD, RUN_FILES, Files, is_gguf
from workbench.storage.source import as_path, open_checkpoint
from workbench.storage.writer import link_or_copy
from workbench.training.config import find_teacher
from workbench.training.plan import TrainingPlan, make_training_plan, training_fingerprint
from workbench.training.stages import StageRunner


def options_for(recipe: Recipe, keywords: Mapping[str, Any]) -> Options:
    """Those of `train` if the recipe or a keyword is one for training, and otherwise those of `oneshot`."""
    return parse_training_options(keywords) if call_for(recipe, keywords) == "train" else parse_options(keywords)


def plan_run(info: ModelInfo, recipe: Recipe, options: Options, read_data: bool = True) -> Plan:
    options = replace(options, tasks=read_tasks(options.tasks))
    if options.tasks:
        tokenizer = Encoder(options.data.given_tokenizer, lambda: info.tokenizer).tokenizer
        require_answerable(options.tasks, info, options.asked_device, options.limits or None, tokenizer=tokenizer)
    if isinstance(options, TrainingOptions):
        plan: Plan = make_training_plan(info, recipe, options, read_data)
    else:
        plan = make_plan(info, recipe, options, read_data)
    return replace(plan, notices=(*info.skeleton.checkpoint.notices, *plan.notices))


def run(
    model: Any,
    recipe: Recipe,
    options: Options,
    output_dir: str | os.PathLike[str] | None,
    on_event: Listener | None,
    changes_model: bool = True,
) -> Any:
    """Returns the Result, or None on a rank that cannot see the output. `changes_model` is about a loaded one."""
    options = replace(options, tasks=read_tasks(options.tasks))
    source = ModelSource(with_base(model, options.base_model), options.revision, options.trust_remote_code)
    # GGUF and MLX hold only a part of some models, and a model cannot be saved as them again.
    block_format = block_format_for(recipe, options)
    is_writable = changes_model and source.is_loaded and takes_dense_weights(model)
    in_place = is_writable and not block_format and not _shares_weights_with_teacher(model, options)
    output = (new_run_folder(hidden=in_place) if output_dir is None else as_path(output_dir)).absolute()
    file = None
    if is_gguf(output):
        if not isinstance(block_format, Gguf):
            raise WorkbenchError(
                f"{output.name} is the name of a GGUF file, but this recipe writes a folder. Name a folder, or use a "
                "preset for llama.cpp, such as q4_k_m."
            )
        file, output = output, new_run_folder().absolute()

    with launched_group() if options.launched > 1 else nullcontext(ProcessGroup()) as world:
        try:
            with (
                listening(on_event) if world.is_main else nullcontext() as listener,
                Reporter(listener, options.device) as reporter,
                torch.random.fork_rng(devices=[]),
            ):
                data = _write_output(source, recipe, options, output, file, reporter, world)
        except BaseException as error:
            if in_place:
                error.add_note("No block of the model has changed.")
            raise

        result = None
        if folder := _output_of_rank_0(output, world):
            result = Result(folder, device=options.asked_device, trust_remote_code=options.trust_remote_code)
            result.data = data or result.data  # This one has its first row, which no file holds.
            if file:
                result.notices = (*result.notices, Notice("note", f"The model is {file}. The folder keeps its record."))
            if in_place:
                result.model = updated(model, folder, is_cut=bool(result.cuts))
        elif in_place:
            warn([Notice("warning", f"Rank {world.rank} cannot see the output, so its model stays as it was.")])
        world.all_gather(None)

    if in_place and output_dir is None and world.is_main:
        weakref.finalize(result, remove_written, output)
    return result


def _write_output(
    source: ModelSource,
    recipe: Recipe,
    options: Options,
    output: Path,
    file: Path | None,
    reporter: Reporter,
    world: ProcessGroup,
) -> DataReport | None:
    """Every rank works, and rank 0 writes. Returns the report on the data. `file` is a further name for a GGUF."""
    reporter.progress("prepare", 0, 1)
    info = ModelInfo(source.open(), options.trust_remote_code)
    with ExitStack() as stack:
        # The output is claimed first, so that one which cannot be written is refused before any data is read.
        if world.is_main:
            inputs = _inputs(source, info, recipe, options)
            if file:
                stack.enter_context(_linked(output / GGUF_FILE, file, inputs, options.overwrite))
            extra = block_format.extra_files if (block_format := block_format_for(recipe, options)) else ()
            draft = stack.enter_context(_new_output(output, inputs, options.overwrite, extra))

        plan = _agreed(plan_run(info, recipe, options), world)
        if world.is_main:
            reporter.planned(Planned(len(plan.blocks), plan.peak_bytes, plan.forecast.device_bytes or None))
            reporter.deliver(plan.notices)
        if source.is_loaded and _shares_weights_with_teacher(source.source, options):
            message = "The model and its teacher share their weights, so both stay as they are. Use result.model."
            reporter.notice(Notice("warning", message))
        elif source.is_loaded and not takes_dense_weights(source.source):
            message = "A model with an adapter or bitsandbytes' layers is not changed in place. Use result.model."
            reporter.notice(Notice("note", message))

        store = stack.enter_context(_open_store(plan, output, reporter, world))
        stack.enter_context(reporter.counting_in(store))
        _require_room(plan, source, store, world)
        start = source
        if plan.cutting:
            plan, start = _after_cuts(
                plan, source, options, inputs.files if world.is_main else {}, store, reporter, world
            )
        if isinstance(plan, TrainingPlan):
            outcome = StageRunner(plan, start, source, store, reporter, world).run()
        else:
            outcome = compress(plan, start, store, reporter, world)

        if outcome.diverged_at is not None:
            _rescue(plan, inputs if world.is_main else None, outcome, output, store, reporter, world)
        if world.is_main:
            _publish(plan, inputs, outcome, draft, store, reporter)
        world.all_gather(None)
    return plan.data


def _after_cuts(
    plan: Plan,
    source: ModelSource,
    options: Options,
    files: Files,
    store: ResumeStore,
    reporter: Reporter,
    world: ProcessGroup,
) -> tuple[Plan, ModelSource]:
    """Makes the cuts. Returns the plan for the blocks that really stay, and the cut model."""
    data = plan.calibration if isinstance(plan, TrainingPlan) else plan.samples
    assert plan.cutting and data
    files = {name: file for name, file in files.items() if name not in RUN_FILES}
    folder, results = cut_model(plan, data, files, store, reporter, world)
    cut = source.of_folder(folder)
    info = plan.cutting.source.reshaped(cut.open())
    rest = make_plan(info, plan.recipe, replace(options, is_cut=True), samples=data)
    shape = {name: getattr(rest, name) for name in ("options", "skeleton", "blocks", "steps", "output", "readers")}
    return replace(plan, **shape, cutting=replace(plan.cutting, info=info, results=results)), cut


def _inputs(source: ModelSource, info: ModelInfo, recipe: Recipe, options: Options) -> Inputs:
    """The side files that the output takes over, and the folders that it must never replace."""
    checkpoint = info.skeleton.checkpoint
    inputs = Inputs.of_model(source.source, checkpoint.record) if source.is_loaded else Inputs.of_files(checkpoint)
    if isinstance(options, TrainingOptions) and (teacher := find_teacher(info, recipe, options).source):
        inputs = inputs.also_from(teacher.folders())
    return inputs.with_tokenizer(options.data.given_tokenizer)


def _new_output(
    output: Path, inputs: Inputs, overwrite: bool, extra: Sequence[str] = ()
) -> AbstractContextManager[Path]:
    return new_output(output, inputs, overwrite=overwrite, to_come=[*described_by(inputs), *extra])


@contextmanager
def _linked(written: Path, file: Path, inputs: Inputs, overwrite: bool) -> Iterator[None]:
    """Claims `file`, and on a clean exit gives it the content of `written`."""
    with new_gguf_file(file, inputs, overwrite=overwrite) as draft:
        yield
        link_or_copy(written, draft / GGUF_FILE)


def _agreed(plan: Plan, world: ProcessGroup) -> Plan:
    """The plan that all ranks follow. Whether to train by block depends on free memory, so rank 0 decides."""
    require_same_work(plan, world)
    if isinstance(plan, TrainingPlan):
        return replace(plan, configs=world.all_gather(plan.configs)[0])
    return plan


def identity_of(plan: Plan) -> str:
    """A hash of everything that decides the output's weights."""
    if isinstance(plan, TrainingPlan):
        return training_fingerprint(plan)
    return fingerprint(plan)


def _open_store(
    plan: Plan, output: Path, reporter: Reporter, world: ProcessGroup
) -> AbstractContextManager[ResumeStore]:
    total, unit = (len(plan.stages), "stages") if isinstance(plan, TrainingPlan) else (len(plan.blocks), "blocks")
    return open_resume_store(
        output,
        identity_of(plan),
        total,
        unit,
        rank=world.rank,
        resume=plan.options.resume,
        tell=reporter.notice,
    )


def _require_room(plan: Plan, source: ModelSource, store: ResumeStore, world: ProcessGroup) -> None:
    release_cache(plan.options.device)
    require_memory(plan.forecast, plan.options)
    # The ranks that the call starts read a loaded model from a copy, which the forecast does not count.
    copy_bytes = plan.source_bytes if source.is_loaded and len(plan.options.devices) > 1 else 0
    require_disk(plan.forecast, world.is_main, store.folder, used_bytes(store.folder) - copy_bytes)


def _publish(plan: Plan, inputs: Inputs, outcome: Outcome, draft: Path, store: ResumeStore, reporter: Reporter) -> None:
    """Fill the draft of the output with the weights, the card and the record, and verify it."""
    options, is_trained = plan.options, bool(outcome.stages)
    if blocks := plan.output.blocks:
        model = blocks.text_model(read_weights(outcome.weights))
        reporter.deliver(blocks.target.format.write(model, draft, options.max_shard_size))
    elif is_trained or options.is_repacked:
        notices = write_checkpoint(
            open_checkpoint(outcome.weights),
            draft,
            max_shard_size=options.max_shard_size,
            save_compressed=options.save_compressed,
            sparse_format=options.sparse_format,
            link=is_trained,
        )
        reporter.deliver(notices)
    else:
        store.hand_over(draft)

    quality = outcome.stages[-1].quality if is_trained else None
    if outcome.original:  # The saved files are measured, so that the figure is that of what the user gets.
        saved = build_skeleton(open_checkpoint(draft), like=None if blocks else plan.skeleton.model)
        quality = measure(plan, saved, outcome.original, reporter)
    if quality and plan.cutting and plan.samples:
        saved = build_skeleton(open_checkpoint(draft), like=None if blocks else plan.skeleton.model)
        with working(options.device):
            sample = continuation(saved, plan.source, plan.samples.tokenizer, options.device, reporter.tick)
        outcome = replace(outcome, sample=sample)
    if quality and options.tasks:
        quality = replace(quality, tasks=_answer_tasks(plan, draft, reporter))

    reporter.progress("verify", 0, 1)
    plan = replace(plan, steps=outcome.steps or plan.steps)
    write_card(draft, plan, outcome, quality)
    write_record(draft, plan, outcome, quality, inputs, reporter)
    verification = verify(draft)
    if not verification and not is_trained:  # Resuming would give the same files. A training is too dear to drop.
        store.forget()
    verification.require()
    reporter.progress("verify", 1, 1)


def _answer_tasks(plan: Plan, folder: Path, reporter: Reporter) -> dict[str, TaskResult]:
    """A task that fails does not cost the run its checkpoint."""
    options, teacher = plan.options, plan.teacher.source if isinstance(plan, TrainingPlan) else None
    original = (teacher.open() if teacher else plan.source).checkpoint
    try:
        return measure_tasks(
            options.tasks,
            open_checkpoint(folder),
            original,
            device=options.asked_device,
            trust_remote_code=options.trust_remote_code,
            max_memory=options.limits or None,
            progress=partial(reporter.progress, "evaluate"),
        )
    except WorkbenchError as error:
        # The cause may quote a row or a path, and a run's notices are published with it.
        warn([Notice("warning", f"The tasks were not measured: {error}")])
        reporter.notice(Notice("warning", "The tasks could not be measured. wb.evaluate tries again, and says why."))
        return {}


def _rescue(
    plan: Plan,
    inputs: Inputs | None,
    outcome: Outcome,
    output: Path,
    store: ResumeStore,
    reporter: Reporter,
    world: ProcessGroup,
) -> NoReturn:
    """Publish the last good state of a training that diverged beside the output, and raise on every rank."""
    message = f"The loss or its gradient stopped being finite at step {outcome.diverged_at:,}, so training ended there."
    folder = output.with_name(f"{output.name}-last-good")
    if folder.exists():
        folder = folder.with_name(f"{folder.name}-{secrets.token_hex(3)}")
    if inputs:  # Only rank 0 has them.
        reporter.notice(Notice("warning", message))
        with _new_output(folder, inputs, overwrite=False) as draft:
            _publish(plan, inputs, outcome, draft, store, reporter)
    folder = world.all_gather(folder)[0]
    store.forget()
    remedy = "Lower learning_rate, or use mixed_precision='no'."
    raise TrainingError(f"{message} The last good state is saved in {folder}. {remedy}", folder)


def _output_of_rank_0(output: Path, world: ProcessGroup) -> Path | None:
    """None on a machine that cannot see it, and which may well have an older run at the same path."""

    def record(folder: Path) -> bytes | None:
        return (folder / RECORD).read_bytes() if (folder / RECORD).is_file() else None

    folder, written = world.all_gather((output, record(output)))[0]
    return folder if record(folder) == written else None


def _shares_weights_with_teacher(model: nn.Module, options: Options) -> bool:
    if not isinstance(options, TrainingOptions) or not isinstance(options.teacher, nn.Module):
        return False

    def identities(module: nn.Module) -> set[Any]:
        slots = slots_of(unwrapped(module)).values()
        return {identity for slot in slots if not slot.file for identity in slot.identities()}

    return model is options.teacher or not identities(model).isdisjoint(identities(options.teacher))
