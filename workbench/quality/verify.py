"""Checking a saved checkpoint, ours or anyone's: its files, format, model class, ties, sparsity and hashes."""

import os
import re
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn

from workbench.display import Summarised, Summary, Table
from workbench.errors import CheckpointError, ModelError, Notice, some
from workbench.formats.config import TIES, Config, is_embedding, is_tied
from workbench.formats.interface import ModelLayout
from workbench.formats.reading import audits, dense_tensors, source_format_of
from workbench.formats.reshaping import split_rows
from workbench.models.skeleton import Skeleton, build_skeleton
from workbench.storage.lazy import LazyTensor, Tensors, in_memory
from workbench.storage.manifest import hashes_of, parse_manifest
from workbench.storage.shards import read_index, read_weights, weight_files
from workbench.storage.side_files import (
    BASE_CARD,
    CARD,
    CONFIG,
    GGUF_FILE,
    INDEX,
    MODELFILE,
    RECORD,
    is_gguf,
    is_licence,
    is_shard_or_index,
    is_tokenizer_file,
    read_json,
    side_files,
    tokenizer_fingerprint,
)
from workbench.storage.source import Checkpoint, as_path, open_checkpoint
from workbench.storage.values import count_zeros, require_all_finite
from workbench.units import counted, format_size

_SHOWN = 10
_MOST_THREADS = 8
# GPT-2's Conv1D stores its matrix transposed. Other families use these names for a Linear.
_MAYBE_TRANSPOSED = (".c_attn", ".q_attn", ".c_proj", ".c_fc")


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
        return [*self.problems[:_SHOWN], f"and {more} more"] if more > 0 else self.problems


def verify(folder: str | os.PathLike[str], *, architecture: bool = True, values: bool = True) -> Verification:
    """Check the index against the shards, the config against the tensors, ties, values, sparsity and hashes.

    `architecture=False` skips the check against the model class, which imports transformers. `values=False` skips
    the checks that read weights. A folder that does not exist raises CheckpointError.
    """
    is_there = os.path.isdir(path := as_path(folder)) or (is_gguf(path) and os.path.isfile(path))  # noqa: PTH112, PTH113
    fetched = None if is_there else open_checkpoint(folder)
    result = Verification(os.fspath(folder))
    with _collected(result):
        _check(fetched or open_checkpoint(folder), result, architecture, values)
    result.problems = list(dict.fromkeys(result.problems))
    return result


@contextmanager
def _collected(result: Verification) -> Iterator[None]:
    """Record a CheckpointError as a problem, and go on after the block."""
    try:
        yield
    except CheckpointError as error:
        result.problems.append(str(error))


def _check(checkpoint: Checkpoint, result: Verification, architecture: bool, values: bool) -> None:
    tensors, folder = checkpoint.tensors, checkpoint.folder
    assert folder is not None
    result.contents = f"{len(tensors)} tensors, {format_size(sum(tensor.nbytes for tensor in tensors.values()))}"
    result.problems += _file_problems(folder)
    if values:  # Other tools' codes and exponents show their faults only once they are decoded.
        _read_all(dense_tensors(checkpoint) if source_format_of(checkpoint) else tensors, result)
    weights = dense_tensors(checkpoint)

    skeleton = None
    if TIES in checkpoint.config:
        _check_plain_module(checkpoint.config[TIES], weights, result)
    elif architecture:
        with _collected(result):
            skeleton = _check_class(checkpoint, result)
    model = _layout_of(skeleton) if skeleton else _likely_layout(weights)
    findings = list(audits(checkpoint, model))
    for audit in findings:
        result.problems += audit.problems
        result.notices += audit.notices

    if values:
        to_decode = (f"{key}.weight" for audit in findings for key in audit.to_decode)
        _read_all({name: weights[name] for name in to_decode if name in weights}, result)
        ties = skeleton.ties if skeleton else _likely_ties(checkpoint.config, weights)
        result.problems += _tie_problems(weights, ties)
        by_any_name = {key: weights[origin] for key, origin in ties.items()} | weights
        claims = [_Claim(CONFIG, key, _pattern(text)) for audit in findings for key, text in audit.patterns.items()]
        for claim in (*claims, *_claims_of_record(folder)):
            with _collected(result):
                result.problems += _sparsity_problems(by_any_name, claim)
    _check_hashes(folder, result, of_weights=values)


def _file_problems(folder: Path) -> Iterator[str]:
    entry, *shards = weight_files(folder)
    if is_gguf(entry):
        return
    # Only files of the same kind count. Safetensors beside a pickled copy are common on the Hub, and harmless.
    rivals = (path.name for path in folder.glob(f"{entry.partition('.')[0]}*") if is_shard_or_index(path.name))
    own = {entry, *shards, GGUF_FILE}
    with suppress(CheckpointError):  # mlx-lm writes an index even for one shard.
        own |= {entry + INDEX} if set(read_index(folder / (entry + INDEX)).values()) == {entry} else set()
    if stale := sorted(set(rivals) - own):
        yield f"{some(stale)} belong to another save than {entry}. Delete them."
    if entry.endswith(INDEX):
        metadata = read_json(folder / entry).get("metadata")
        stated = metadata.get("total_size") if isinstance(metadata, dict) else None
        tensors = read_weights(folder)
        total = sum(tensor.nbytes for tensor in tensors.values())
        with_ties_once = sum(tensor.nbytes for tensor in set(tensors.values()))
        if stated not in (total, with_ties_once):
            yield f"{entry} gives total_size as {stated}, but the tensors take {total} bytes."


def _read_all(tensors: Tensors, result: Verification) -> None:
    pool = ThreadPoolExecutor(min(torch.get_num_threads(), _MOST_THREADS))
    try:
        for read in [pool.submit(require_all_finite, name, tensor) for name, tensor in tensors.items()]:
            with _collected(result):
                read.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _check_plain_module(ties: object, weights: Tensors, result: Verification) -> None:
    result.notices.append(Notice("note", "These are a plain module's weights, so there is no class to check them by."))
    if not isinstance(ties, dict):
        result.problems.append(f"{TIES} in config.json is malformed.")
    elif lost := [str(origin) for origin in ties.values() if str(origin) not in weights]:
        result.problems.append(f"config.json ties other tensors to {some(lost)}, which the files lack.")


def _check_class(checkpoint: Checkpoint, result: Verification) -> Skeleton | None:
    """Compare the tensors with the model's class, and return the model. Returns None if it cannot be built."""
    if not checkpoint.config:
        raise CheckpointError("config.json is missing, so transformers cannot load these weights.")
    try:
        skeleton = build_skeleton(checkpoint, trust_remote_code=False)
    except ModelError as error:
        result.notices.append(Notice("warning", f"The tensors were not checked against the model class. {error}"))
        return None
    if skeleton.extra_keys:
        message = f"{type(skeleton.model).__name__} does not load {some(skeleton.extra_keys)}."
        result.notices.append(Notice("note", message))
    return skeleton


def _layout_of(skeleton: Skeleton) -> ModelLayout:
    modules = {
        skeleton.key_of(name): (name, "Linear" if isinstance(module, nn.Linear) else "Embedding")
        for name, module in skeleton.model.named_modules()
        if isinstance(module, nn.Linear | nn.Embedding)
    }
    matrices = [key for key in modules if f"{key}.weight" in skeleton.weights]
    shared = [origin.removesuffix(".weight") for key, origin in skeleton.ties.items() if key not in skeleton.weights]
    return ModelLayout(matrices, modules, shared)


def _likely_layout(weights: Tensors) -> ModelLayout:
    matrices = (name for name, tensor in weights.items() if name.endswith(".weight") and len(tensor.shape) == 2)
    return ModelLayout([name.removesuffix(".weight") for name in matrices])


def _likely_ties(config: Config, weights: Tensors) -> dict[str, str]:
    """Without the model's class, a tie is known only where there is one embedding that the head could share."""
    embeddings = [name for name in weights if is_embedding(name.removesuffix(".weight"))]
    return {"lm_head.weight": embeddings[0]} if is_tied(config) and len(embeddings) == 1 else {}


def _tie_problems(weights: Tensors, ties: Mapping[str, str]) -> Iterator[str]:
    """`ties` gives, for a key that need not be stored, the key whose tensor it shares."""
    for key, origin in ties.items():
        first, second = weights.get(key), weights[origin]
        if first is None or first is second:
            continue
        pairs = ((first.rows(*span), second.rows(*span)) for span in first.spans())
        if first.shape != second.shape or not all(torch.equal(one, other.to(one.dtype)) for one, other in pairs):
            yield f"config.json ties {key} to {origin}, but they differ. Set tie_word_embeddings to false."


@dataclass(frozen=True)
class _Claim:
    """What a file says of the zeros in one layer."""

    origin: str
    key: str
    pattern: tuple[int, int] | None
    sparsity: float = 0.0


def _claims_of_record(folder: Path) -> list[_Claim]:
    if not (folder / RECORD).exists():
        return []
    try:
        return [
            _Claim(RECORD, str(layer["key"]), _pattern(layer.get("pattern")), float(layer.get("sparsity") or 0))
            for layer in (read_json(folder / RECORD).get("plan") or {}).get("layers") or []
        ]
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
        raise CheckpointError(f"{RECORD} has no readable list of layers. Restore it, or delete it.") from None


def _pattern(text: object) -> tuple[int, int] | None:
    match = re.fullmatch(r"([1-9]\d{0,5}):([1-9]\d{0,5})", str(text))
    return (int(match[1]), int(match[2])) if match else None


def _sparsity_problems(weights: Tensors, claim: _Claim) -> Iterator[str]:
    if not (claim.pattern or claim.sparsity):
        return
    expert = _expert(weights, claim.key)
    weight = expert or weights.get(f"{claim.key}.weight")
    if weight is None:
        yield f"{claim.origin} says that {claim.key} is sparse, but there is no such layer."
        return
    count = count_zeros(weight, claim.pattern or (1, 1))
    if claim.pattern and not count.has_pattern:
        may_be_transposed = expert or (claim.key.endswith(_MAYBE_TRANSPOSED) and len(weight.shape) == 2)
        if not (may_be_transposed and count_zeros(in_memory(weight.read().t()), claim.pattern).has_pattern):
            yield f"{claim.key} breaks the {claim.pattern[0]}:{claim.pattern[1]} pattern that {claim.origin} states."
    if count.zeros + 1 < claim.sparsity * weight.numel:
        share = count.zeros / weight.numel
        yield f"{claim.key} has {share:.2%} of zeros, but {claim.origin} states {claim.sparsity:.2%}."


def _expert(weights: Tensors, key: str) -> LazyTensor | None:
    """Return the matrix that a key such as `experts.down_proj.3` names in a tensor for all experts."""
    name, _, index = key.rpartition(".")
    stack = weights.get(name) or weights.get(f"{name}.weight")
    if stack and len(stack.shape) == 3 and index.isdecimal() and int(index) < stack.shape[0]:
        return split_rows(stack, stack.shape[0])[int(index)]
    return None


def _check_hashes(folder: Path, result: Verification, of_weights: bool) -> None:
    """Compare the files with the run's record. Cards, licences and Modelfiles are the user's to edit."""
    if not (listed := parse_manifest(folder / RECORD).files):
        return
    wanted = {name: value for name, value in listed.items() if of_weights or not is_shard_or_index(name)}
    inside = [name for name in wanted if not Path(name).anchor and ".." not in Path(name).parts]
    # A damaged record may list a name that is too long for a file, at which Path.is_file raises.
    hashes = hashes_of({name: folder / name for name in inside if os.path.isfile(folder / name)})  # noqa: PTH113
    changed = [name for name in wanted if hashes.get(name) != wanted[name]]

    present = side_files(folder)
    if any(map(is_tokenizer_file, listed)):
        changed += [name for name in present if is_tokenizer_file(name) and name not in listed]
    if any(map(is_tokenizer_file, changed)):
        recorded = read_json(folder / RECORD).get("tokenizer")
        if recorded and recorded == tokenizer_fingerprint(present):  # The same tokenizer has been saved again.
            changed = [name for name in changed if not is_tokenizer_file(name)]

    if edited := [name for name in changed if name in (CARD, BASE_CARD, MODELFILE) or is_licence(name)]:
        result.notices.append(Notice("note", f"Edited or removed since the run: {some(edited)}."))
    for name in (name for name in changed if name not in edited):
        fault = "is not the file that the run wrote" if name in hashes or name in present else "is missing"
        result.problems.append(
            f"{name} {fault}, according to the hashes in {RECORD}. "
            "Restore it, or save the run again to keep the change."
        )
