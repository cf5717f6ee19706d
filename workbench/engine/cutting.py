"""Carrying out a recipe's cuts, block by block, into a checkpoint that its other steps then start from."""

import json
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from pydantic import TypeAdapter

from workbench.algorithms.cuts.base import Cut, CutResult, Decision
from workbench.data.general import with_general_text
from workbench.data.prepare import Data, batches
from workbench.engine.activations import ActivationCache, ActivationStream
from workbench.engine.backward import Backward, spread_samples
from workbench.engine.distributed import ProcessGroup
from workbench.engine.reporter import Reporter
from workbench.engine.resume import ResumeStore
from workbench.engine.run import working
from workbench.errors import Notice, RankError
from workbench.models.devices import release_heap
from workbench.models.layers import matrix
from workbench.models.reshaped import fresh
from workbench.models.runner import Batch, SequentialRunner, overflow_error, runner_for
from workbench.models.skeleton import Skeleton
from workbench.planning.cutting import WEIGHING_TOKENS, general_share
from workbench.planning.plan import Plan, batch_tokens
from workbench.quality.evaluate import data_needs
from workbench.samples import Sample
from workbench.storage.lazy import LazyTensor, Tensors, in_memory
from workbench.storage.shards import read_weights
from workbench.storage.side_files import Files, write_config, write_files
from workbench.storage.writer import sync, write_tensors
from workbench.units import counted

_RESULTS = TypeAdapter(tuple[list[CutResult], list[Notice]])
_ONE_FILE = 1 << 60
_PRUNED = 0.4
"""A share of zeros that rounding alone does not leave."""


def cut_model(
    plan: Plan, data: Data, files: Files, store: ResumeStore, reporter: Reporter, world: ProcessGroup
) -> tuple[Path, list[CutResult]]:
    """Returns the folder of the cut model, and what was cut. Rank 0 does the work, and gives it the side `files`."""
    folder = world.all_gather(store.cuts)[0]
    if world.is_main and not (folder / "results.json").is_file():
        with working(plan.options.device):
            _Cutter(plan, data, store, reporter).run(files)
    elif world.is_main and not store.done:
        reporter.resumed(Notice("note", "Resumed after the cut, which was finished."), store.folder, 1, 1, "cuts")
    world.all_gather(None)
    if not all(world.all_gather((folder / "results.json").is_file())):
        raise RankError(f"Some rank cannot see {folder.parents[1]}. To cut on several machines, use a common disk.")
    results, notices = _RESULTS.validate_json((folder / "results.json").read_bytes())
    reporter.deliver(notices if world.is_main else [])
    return folder / "model", results


class _Decisions(dict[str, LazyTensor]):
    """One cut's decisions, of which each is kept in a folder as it is made. They outlast a kill."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        for part in folder.glob("done-*"):
            self.update(_read(part))

    def has(self, part: object) -> bool:
        return (self.folder / f"done-{part}").is_dir()

    def add(self, part: object, decision: Decision, warnings: Sequence[str] = ()) -> None:
        shutil.rmtree(draft := self.folder / "draft", ignore_errors=True)
        draft.mkdir()
        if decision:
            write_tensors({name: in_memory(tensor) for name, tensor in decision.items()}, draft, _ONE_FILE, True)
        (draft / "warnings.json").write_text(json.dumps(list(warnings)), encoding="utf-8")
        _sync_all(draft)
        self.update(_read(draft.rename(self.folder / f"done-{part}")))

    def warnings(self) -> list[str]:
        files = sorted(self.folder.glob("done-*/warnings.json"))
        return list(dict.fromkeys(message for file in files for message in json.loads(file.read_bytes())))


def _read(folder: Path) -> Tensors:
    return read_weights(folder) if any(folder.glob("*.safetensors")) else {}


def _sync_all(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        sync(path)


class _Cutter:
    def __init__(self, plan: Plan, data: Data, store: ResumeStore, reporter: Reporter) -> None:
        assert plan.cutting
        self._plan, self._cutting, self._data, self._store, self._reporter = plan, plan.cutting, data, store, reporter
        self._blocks = len(plan.cutting.source.blocks)
        self._total = self._blocks * len(plan.cutting.makers)

    def run(self, files: Files) -> None:
        folder, skeleton = self._store.cuts, self._cutting.source.skeleton
        if done := self._store.cut_blocks:
            notice = Notice("note", f"Resumed the cut after {counted(done, 'block')}.")
            self._reporter.resumed(notice, self._store.folder, done, self._total, "blocks of the cut")
        results, notices = [], list[Notice]()
        for number, make in enumerate(self._cutting.makers):
            cut, decisions = make(skeleton), _Decisions(folder / str(number))
            skeleton = self._cut(cut, decisions, number * self._blocks)
            results.append(cut.result(decisions))
            notices += [Notice("warning", message, cut.step) for message in decisions.warnings()]
            cut.finish(decisions)

        shutil.rmtree(model := folder / "model", ignore_errors=True)
        model.mkdir()
        write_tensors(skeleton.checkpoint.tensors, model, self._plan.options.max_shard_size, True)
        write_config(model, skeleton.checkpoint.config)
        write_files(model, files)
        (draft := folder / "results.partial").write_bytes(_RESULTS.dump_json((results, notices)))
        _sync_all(model)
        sync(draft)
        draft.rename(folder / "results.json")
        self._reporter.progress("cut", self._total, self._total)

    def _cut(self, cut: Cut, decisions: _Decisions, first: int) -> Skeleton:
        """After a kill, the samples go through the finished blocks again, but nothing is decided again."""
        device, reporter = self._plan.options.device, self._reporter
        samples = with_general_text(self._data, data_needs(cut.source, True, False), general_share(cut.modifier))
        inputs = batches(samples, self._plan.options.data.batch_size, batch_tokens(device))
        source = runner_for(fresh(cut.source), device, samples)
        reporter.progress("cut", first, self._total, cut.blocks[0])
        if not decisions.has("survey"):
            decisions.add("survey", cut.survey(source, samples, reporter.tick) | self._losses(cut, source, samples))
        spans = cut.spans(decisions)
        if all(decisions.has(span.start) for span in spans):
            return cut.view(decisions)

        runner = runner_for(cut.view(decisions), device, samples)
        shutil.rmtree(scratch := self._store.cuts / "activations", ignore_errors=True)
        scratch.mkdir()
        there, in_ram = (room // (1 + cut.follows_source) for room in self._plan.forecast.cut_activations)
        stream = ActivationStream(runner, inputs, ActivationCache(scratch, there, in_ram), in_place=True)
        targets = ActivationStream(source, inputs, ActivationCache(scratch, there, in_ram, "source-"), in_place=True)
        for index, span in enumerate(spans):
            reporter.progress("cut", first + span.start, self._total, cut.blocks[span.start])
            while cut.follows_source and targets.at < span.stop:
                self._advance(targets, source)
            if not decisions.has(span.start):
                pairs = partial(self._pairs, stream, targets if cut.follows_source else None, span.start)
                warnings: list[str] = []
                with source.module_loader.loaded(cut.blocks[span.start]):
                    decision = cut.decide(source, span, pairs, decisions, warnings.append)
                fitted = (key.removeprefix("weight:") for key in decision if key.startswith("weight:"))
                if (name := next(fitted, None)) and (cut.source.tensor(name).read() == 0).float().mean() > _PRUNED:
                    warnings.append(
                        "The source is pruned, and the layers that a cut fits lose their zeros. Prune last."
                    )
                decisions.add(span.start, decision, warnings)
                del decision
                reporter.resume_point(self._store.folder, first + span.stop, self._total, "blocks of the cut")
            if index + 1 < len(spans):
                self._advance(stream, runner)
            release_heap()
        shutil.rmtree(scratch)
        return cut.view(decisions)

    def _losses(self, cut: Cut, runner: SequentialRunner, samples: Sequence[Sample]) -> Decision:
        """For each input of the cut's layers, the second-order KL without it. A block with no gradients ends that."""
        if not (layers := cut.weighed_layers()):
            return {}
        losses: Decision = {}

        def add(layer: str, _: int, inputs: torch.Tensor, gradients: torch.Tensor) -> None:
            weight = matrix(runner.model.get_submodule(layer))
            effects = (gradients.to(weight) @ weight).float() * inputs
            losses[f"losses:{layer}"] = effects.flatten(0, -2).square().sum(0) + losses.get(f"losses:{layer}", 0)

        rows = [samples[place] for place in spread_samples(samples, wanted=WEIGHING_TOKENS)]
        backward = Backward(runner, rows, self._store.cuts / "backward", self._reporter, None)
        backward.to_head()
        for index, block in reversed(list(enumerate(runner.blocks))):
            if backward.through(index, {x: partial(add, x) for x in layers if x.startswith(f"{block}.")}):
                break
        backward.close()
        return {name: values.cpu() for name, values in losses.items()}

    def _advance(self, stream: ActivationStream, runner: SequentialRunner) -> None:
        with runner.module_loader.loaded(runner.blocks[index := stream.at]):
            for _ in stream.through(index, keep=True):
                self._reporter.tick()
        if not stream.is_finite:
            raise overflow_error(runner)
        stream.move_on(deletes_files=True)

    def _pairs(
        self, stream: ActivationStream, targets: ActivationStream | None, index: int
    ) -> Iterator[tuple[Batch, torch.Tensor | None]]:
        """The cut model's batches, as the source's block `index` takes them."""
        for piece in stream.cut():
            self._reporter.tick()
            batch = stream.batch(piece)
            calls = {index: batch.calls[stream.at]} if stream.at in batch.calls else {}
            yield replace(batch, calls=calls), targets.batch(piece).hidden if targets else None
