"""An output folder: what goes into it beside the weights, what stays private, and what it must never replace."""

import copy
import json
import os
import re
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError
from torch import nn

from workbench.data.encoder import load_named_tokenizer
from workbench.errors import CheckpointError, DataError, Notice, WorkbenchError, some
from workbench.formats.gguf.format import MADE_BY
from workbench.storage.adapter import with_base
from workbench.storage.cache import digest, recall, remember
from workbench.storage.gguf.file import read_gguf
from workbench.storage.manifest import MANIFEST_KEYS, parse_manifest, read_manifest, write_manifest
from workbench.storage.runs import MODEL_COPY
from workbench.storage.side_files import (
    BASE_CARD,
    CARD,
    GGUF_FILE,
    RECIPE,
    RECORD,
    Files,
    content_of,
    is_gguf,
    is_local,
    is_processor_file,
    is_tokenizer_file,
    json_bytes,
    left_out,
    read_files,
    side_files,
    without_local_paths,
    write_files,
)
from workbench.storage.source import Checkpoint, carried_files, gguf_in
from workbench.storage.staging import staged, staged_file

ELSEWHERE = ".../"
"""What a record has in place of the folders above a local model or dataset."""
_QUOTED_ROLE = re.compile(r"(?<=^Chats have roles) such as .*,(?= which the chat template)")


class LocalNotes(BaseModel):
    """What only the machine that made a run knows of it."""

    paths: dict[str, str] = {}
    """The full path of each local model and dataset, by the name that the record has for it."""
    left_out: list[str] = []
    """The files beside the source that were not copied."""
    changes: list[Any] = []
    """The places in the held-out rows that changed most."""
    flips: dict[str, list[Any]] = {}
    """The answers that flipped, by task."""


def local_notes(record: dict[str, Any]) -> LocalNotes:
    with suppress(ValidationError):
        return LocalNotes.model_validate(recall(_notes_name(record)))
    return LocalNotes()


def published(record: dict[str, Any], left_out: Sequence[str] = ()) -> dict[str, Any]:
    """Return a record from any release without its paths and quoted data. `located` puts them back."""
    record = copy.deepcopy(record)
    record.setdefault("run_id", digest(record))
    notes = local_notes(record)
    notes.left_out += left_out
    public_names: dict[str, str] = {}

    def public(name: str) -> str:
        if not is_local(name):
            return name
        is_public = name.startswith(ELSEWHERE)
        path = name if is_public else str(Path(os.path.expanduser(name)).absolute())  # noqa: PTH111 (It never raises.)
        if path not in public_names:
            short = ELSEWHERE + last_name(path)
            if short in public_names.values():
                short += f" ({len(public_names) + 1})"
            public_names[path] = short
            if not is_public:
                notes.paths[short] = path
        return public_names[path]

    _rename(record, public)
    for notice in record["notices"]:
        notice["message"] = _QUOTED_ROLE.sub("", notice["message"])
    if record["data"]:
        record["data"]["example"] = ""
    for quality in filter(None, [record["quality"], *(stage["quality"] for stage in record["stages"])]):
        changes = quality.pop("changes", None)
        flips = {name: list(x) for name, task in quality.get("tasks", {}).items() if (x := task.pop("flips", None))}
        if quality is record["quality"]:
            notes.changes, notes.flips = list(changes or notes.changes), flips or notes.flips
    record["source"]["recipes"] = [
        recipe for text in record["source"]["recipes"] if (recipe := _without_comments(text))
    ]
    if notes.model_dump() != local_notes(record).model_dump():
        remember(_notes_name(record), notes.model_dump())
    return record


def located(record: dict[str, Any]) -> dict[str, Any]:
    """Return a record with what only this machine knows. A damaged one is left for its reader to refuse."""
    notes, record = local_notes(record), copy.deepcopy(record)
    with suppress(KeyError, TypeError, AttributeError):
        _rename(record, lambda name: notes.paths.get(name, name))
        record["quality"]["changes"] = notes.changes
        for name, flips in notes.flips.items():
            record["quality"]["tasks"][name]["flips"] = flips
    return record


def last_name(name: str) -> str:
    """Return the last part of a Hub id, or of a path from any system."""
    return PureWindowsPath(os.path.normpath(name)).name


def _without_comments(recipe: str) -> str | None:
    """Return a recipe's text without its comments, or None if it is no recipe."""
    from workbench.recipe.recipe import Recipe

    with suppress(WorkbenchError):
        return Recipe.load(f"{recipe}\n# Text of several lines is never taken for a path.").to_yaml()
    return None


def _rename(record: dict[str, Any], rename: Callable[[str], str]) -> None:
    """Change the name of every model and dataset in the record, in place."""
    for model in filter(None, (record.get("original"), record["source"])):
        model["name"] = rename(model["name"])
        if base := model.get("base_model"):
            model["base_model"] = rename(base)
    if teacher := record.get("measured_against"):
        record["measured_against"] = rename(teacher)
        # A name without folders is no secret, and may be an ordinary word of a message.
        if last_name(teacher) != teacher:
            for notice in record["notices"]:
                notice["message"] = notice["message"].replace(teacher, record["measured_against"])
    if (settings := record.get("settings")) and (dataset := settings["dataset"]):
        settings["dataset"] = rename(dataset) if isinstance(dataset, str) else list(map(rename, dataset))


def _notes_name(record: dict[str, Any]) -> str:
    return f"run-{digest(record.get('run_id'))}"


@dataclass(frozen=True)
class Original:
    """The uncompressed model that a checkpoint goes back to."""

    name: str
    revision: str | None = None
    base_model: str | None = None
    """What an adapter was merged into, if the call named that."""

    @classmethod
    def named(cls, name: str | os.PathLike[str], revision: str | None = None, base_model: Any = None) -> "Original":
        with_base(name, base_model)  # It raises for a base that is no name.
        path = os.path.expanduser(name)  # noqa: PTH111 (It never raises.)
        base = None if base_model is None else cls.named(base_model).name
        return cls(os.path.realpath(path) if cls(path).is_folder else os.fspath(name), revision, base)

    @property
    def source(self) -> Any:
        """What opens it, together with `revision`."""
        return with_base(self.name, self.base_model)

    @property
    def is_folder(self) -> bool:
        """It is also true of a GGUF file."""
        return (os.path.isfile if is_gguf(self.name) else os.path.isdir)(self.name)

    @property
    def identity(self) -> tuple[str, str | None, str | None]:
        """What two runs of one model share, though the widget copies a loaded model to a new folder for each."""
        path = Path(self.name)
        return path.name if path.parent.name.startswith(MODEL_COPY) else self.name, self.revision, self.base_model


def original_of(checkpoint: Checkpoint) -> Original | None:
    """Return the original that the checkpoint's run record names, if there is one."""
    with suppress(OSError, ValueError, RecursionError, KeyError, TypeError, AttributeError):
        record = json.loads(checkpoint.record or (checkpoint.folder / RECORD).read_bytes())  # type: ignore[operator]
        return TypeAdapter(Original).validate_python(located(record)["original"])
    return None


FORMAT_VERSION = 1
"""The version of the run record."""
BASE_CARD_LINK = f" The original's card is [{BASE_CARD}]({BASE_CARD})."
_OF_ONE_FORM = re.compile(rb"^- (Read by|Tensor-parallel sizes|Serving): .*\n", re.MULTILINE)
"""What a card says of the form in which its run was saved."""


@dataclass(frozen=True)
class Inputs:
    """What an output is made from."""

    files: Files
    """The side files to write, as they may be published."""
    left_out: list[str]
    folders: list[Path]
    ancestors: frozenset[str]
    """The hashes of the weights that those folders were made from."""

    @classmethod
    def of_folder(cls, folder: Path | None) -> "Inputs":
        return cls._of(carried_files(folder), folder, [folder] if folder else [])

    @classmethod
    def of_files(cls, checkpoint: Checkpoint) -> "Inputs":
        """Like `of_folder`, but a merged checkpoint is made from the folders of its adapter and its base."""
        return cls._of(carried_files(checkpoint.folder), next(iter(checkpoint.folders), None), checkpoint.folders)

    @classmethod
    def of_model(cls, model: nn.Module, record: bytes | None) -> "Inputs":
        """`record` replaces the model's own run record, because it also says whether the weights have changed."""
        from workbench.models.as_checkpoint import origin_of, side_files_of, source_folders

        files = side_files_of(model)
        if RECORD in files and record:
            files[RECORD] = record
        return cls._of(files, origin_of(model), source_folders(model))

    @classmethod
    def _of(cls, files: Files, origin: Path | None, folders: list[Path]) -> "Inputs":
        public = publishable(files)
        ancestors = parse_manifest(files.get(RECORD, b"")).ancestors
        return cls(public, left_out(origin, public), [], ancestors).also_from(folders)

    def also_from(self, folders: list[Path]) -> "Inputs":
        ancestors = self.ancestors.union(*(read_manifest(folder).ancestors for folder in folders))
        return replace(self, folders=[*self.folders, *folders], ancestors=ancestors)

    def with_tokenizer(self, given: Any) -> "Inputs":
        """Put the tokenizer or processor that a call was given in the place of the source's."""
        if given is None:
            return self
        own = without_local_paths(_files_of_tokenizer(given))
        kinds = [kind for kind in (is_tokenizer_file, is_processor_file) if any(map(kind, own))]
        kept = {name: file for name, file in self.files.items() if not any(kind(name) for kind in kinds)}
        return replace(self, files=kept | own)

    def stored_as(self, **storage: Any) -> "Inputs":
        """Note in a run's record the keywords with which its weights are saved again, so that a rerun uses them."""
        record = json.loads(content_of(self.files.get(RECORD, b"{}")))
        if not isinstance(keywords := (record.get("settings") or {}).get("keywords"), dict):
            return self
        files = dict(self.files)
        becomes_dense = keywords.get("save_compressed", True) and not storage["save_compressed"]
        if CARD in files and (becomes_dense or storage["sparse_format"] != keywords.get("sparse_format")):
            files[CARD] = _OF_ONE_FORM.sub(b"", content_of(files[CARD]))
        keywords |= storage
        return replace(self, files=files | {RECORD: json_bytes(record)})

    @property
    def notices(self) -> list[Notice]:
        return left_out_notices(self.left_out)


def left_out_notices(names: Collection[str]) -> list[Notice]:
    message = f"These lie beside the model and are left behind, because no loader reads them: {some(names, 20)}."
    return [Notice("note", message)] if names else []


@contextmanager
def new_output(
    output: str | os.PathLike[str], inputs: Inputs, *, overwrite: bool, to_come: Collection[str] = ()
) -> Iterator[Path]:
    """Yield a folder with the side files in it, which gets its manifest and becomes `output` on a clean exit.

    `to_come` names the files that the caller will write, other than the weights and config.json.
    """
    files = inputs.files | dict.fromkeys(to_come, b"")
    direct = filter(None, (read_manifest(source).weights for source in inputs.folders))
    ancestors = inputs.ancestors.union(direct)
    with staged(
        output, overwrite=overwrite, sources=inputs.folders, ancestors=inputs.ancestors, side_files=files
    ) as folder:
        write_files(folder, inputs.files)
        yield folder
        write_manifest(folder, ancestors)


def new_gguf_file(output: Path, inputs: Inputs, *, overwrite: bool) -> AbstractContextManager[Path]:
    """Like `new_output`, for a folder of which only the GGUF file is kept."""

    def check(path: Path) -> None:
        if not path.exists():
            return
        if any(path.samefile(source) for source in map(gguf_in, inputs.folders) if source):
            raise CheckpointError(f"{path} is the source model, which is never replaced. Choose another name.")
        if not overwrite:
            raise CheckpointError(f"{path} exists. Pass overwrite=True (--overwrite), or choose another name.")
        with suppress(CheckpointError):
            if MADE_BY.items() <= read_gguf(path)[0].items():
                return
        raise CheckpointError(
            f"Workbench did not write {path}, so it is never replaced, even with overwrite=True. Move it away or "
            "delete it, or choose another name."
        )

    return staged_file(output, GGUF_FILE, check)


def publishable(files: Files) -> Files:
    """Return side files without the paths and the data that other tools and earlier releases wrote into them."""
    files = without_local_paths(files)
    if RECORD in files and (record := _published_record(files.pop(RECORD))):
        files[RECORD] = json_bytes(record)
        if CARD in files and BASE_CARD not in files:
            files[CARD] = content_of(files[CARD]).replace(BASE_CARD_LINK.encode(), b"")
    elif RECIPE in files and (recipe := _without_comments(content_of(files.pop(RECIPE)).decode(errors="replace"))):
        files[RECIPE] = recipe.encode()
    return files


def _published_record(file: bytes | Path) -> dict[str, Any] | None:
    """Return None for a record that is damaged or from a later release, since nothing says what is private in it."""
    try:
        record = json.loads(content_of(file))
        if record["format_version"] != FORMAT_VERSION:
            return None
        return {key: value for key, value in published(record).items() if key not in MANIFEST_KEYS}
    except (ValueError, RecursionError, KeyError, TypeError, AttributeError):
        return None


def _files_of_tokenizer(given: Any) -> Files:
    if isinstance(given, str | os.PathLike):
        if (folder := Path(given).expanduser()).is_dir():
            files = side_files(folder)
            if own := {name: files[name] for name in files if is_tokenizer_file(name) or is_processor_file(name)}:
                return own | {name: files[name] for name in files if name.startswith("tokeniz")}
        given = load_named_tokenizer(os.fspath(given))
    if not hasattr(given, "save_pretrained"):
        raise DataError(f"tokenizer must be a transformers tokenizer, an id or a folder, not {type(given)}.")
    with tempfile.TemporaryDirectory(prefix="workbench-tokenizer-") as scratch:
        given.save_pretrained(scratch)
        return read_files(Path(scratch))
