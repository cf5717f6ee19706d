"""Checking a saved checkpoint, ours or anyone's: its files, hashes, sparsity and model class."""

import os
import re
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn

from workbench.display import Summarised, Summary, Table
from workbench.errors import CheckpointError, ModelError, Notice, some
from workbench.formats.bitmask import bitmask_layers
from workbench.formats.compressed_tensors.config import (
    TIES,
    Config,
    Distance,
    closest,
    is_table,
    is_tied,
    reshapings,
    split_rows,
)
from workbench.formats.compressed_tensors.consistency import (
    bitmask_problems,
    file_problems,
    quantization_problems,
    tie_problems,
)
from workbench.formats.compressed_tensors.decoding import QuantizedLayer
from workbench.formats.dense import dense_tensors, quantization_config, quantized_layers
from workbench.models.skeleton import Skeleton
from workbench.storage.lazy import LazyTensor, Tensors, census, in_memory, require_all_finite
from workbench.storage.manifest import hashes_of, parse_manifest
from workbench.storage.side_files import (
    BASE_CARD,
    CARD,
    RECORD,
    is_licence,
    is_shard_or_index,
    is_tokenizer_file,
    read_json,
    side_files,
    tokenizer_fingerprint,
)
from workbench.storage.source import Checkpoint, as_path, open_checkpoint
from workbench.units import counted, format_size


def changed_files(folder: Path, weights: bool) -> tuple[list[str], list[Notice]]:
    """The problems, and a note on the cards and licences, which are the user's to edit."""
    if not (listed := parse_manifest(folder / RECORD).files):
        return [], []
    wanted = {name: value for name, value in listed.items() if weights or not is_shard_or_index(name)}
    inside = [name for name in wanted if not Path(name).anchor and ".." not in Path(name).parts]
    # A damaged record may list a name that is too long for a file, at which Path.is_file raises.
    found = hashes_of({name: folder / name for name in inside if os.path.isfile(folder / name)})  # noqa: PTH113
    changed = [name for name in wanted if found.get(name) != wanted[name]]

    present = side_files(folder)
    if any(map(is_tokenizer_file, listed)):
        changed += [name for name in present if is_tokenizer_file(name) and name not in listed]
    if any(map(is_tokenizer_file, changed)):
        recorded = read_json(folder / RECORD).get("tokenizer")
        if recorded and recorded == tokenizer_fingerprint(present):  # The same tokenizer, saved again.
            changed = [name for name in changed if not is_tokenizer_file(name)]

    edited = [name for name in changed if name in (CARD, BASE_CARD) or is_licence(name)]
    problems = [
        f"{name} {'is not the file that the run wrote' if name in found or name in present else 'is missing'}, "
        f"according to the hashes in {RECORD}. Restore it, or save the run again to keep the change."
        for name in changed
        if name not in edited
    ]
    return problems, [Notice("note", f"Edited or removed since the run: {some(edited)}.")] if edited else []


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


_STORED_AS = ("weight", "weight_packed", "compressed")


def matrix_modules(skeleton: Skeleton) -> dict[str, tuple[str, str]]:
    """The name and kind of each Linear and Embedding, by its key in the files."""
    return {
        skeleton.key_of(name): (name, "Linear" if isinstance(module, nn.Linear) else "Embedding")
        for name, module in skeleton.model.named_modules()
        if isinstance(module, nn.Linear | nn.Embedding)
    }


def target_problems(skeleton: Skeleton, quantization: Config, layers: Mapping[str, QuantizedLayer]) -> Iterator[str]:
    """Readers decide by the config which layers to expect quantized, and fill those they do not find with noise."""
    plain, untargeted = [], []
    for key, (name, kind) in matrix_modules(skeleton).items():
        # Readers fuse experts and convert some other layers, and match them by rules of their own.
        if ".experts." in name or not any(f"{key}.{part}" in skeleton.checkpoint.tensors for part in _STORED_AS):
            continue
        expected = _is_expected_quantized({key, name}, kind, quantization)
        if expected and key not in layers and not quantization.get("dequantize"):
            plain.append(key)
        elif key in layers and not expected:
            untargeted.append(key)
    if plain and layers:
        yield f"config.json quantizes {some(plain)}, which have no weight_scale."
    if untargeted:
        yield f"{some(untargeted)} are stored quantized, but config.json does not quantize them."


def class_notices(skeleton: Skeleton, quantization: Config, layers: Mapping[str, QuantizedLayer]) -> Iterator[Notice]:
    if skeleton.extra_keys:
        yield Notice("note", f"{type(skeleton.model).__name__} does not load {some(skeleton.extra_keys)}.")
    if reshaped := reshapings(quantization):
        yield Notice("warning", f"transformers cannot load {some(reshaped)} packed. Use wb.load or wb.decompress.")
    omitted = (origin for key, origin in skeleton.ties.items() if key not in skeleton.weights)
    if not quantization.get("dequantize") and any(key.removesuffix(".weight") in layers for key in omitted):
        message = "transformers misreads a tied, quantized embedding table in this form. Use wb.load or wb.decompress."
        yield Notice("warning", message)


def _is_expected_quantized(names: set[str], kind: str, quantization: Config) -> bool:
    def rank(targets: list[str] | None) -> tuple[Distance, str]:
        return min(closest(name, targets, kind) for name in names)

    groups = [group for group in quantization["config_groups"].values() if rank(group["targets"])[0] < Distance.NONE]
    if not groups or rank(quantization.get("ignore"))[0] < Distance.NONE:
        return False
    return bool(min(groups[::-1], key=lambda group: rank(group["targets"])).get("weights"))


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

    try:
        skeleton = build_skeleton(checkpoint, trust_remote_code=False)
    except ModelError as error:
        result.notices.append(Notice("warning", f"The tensors were not checked against the model class. {error}"))
        return None
    result.problems += target_problems(skeleton, quantization, layers)
    result.notices += class_notices(skeleton, quantization, layers)
    return [key for key in matrix_modules(skeleton) if f"{key}.weight" in skeleton.weights], skeleton.ties
