"""Writing an output folder: what goes into it beside the weights, and what it must never replace."""

import json
import os
import re
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from workbench.checkpoint.manifest import MANIFEST_KEYS, parse_manifest, read_manifest, write_manifest
from workbench.checkpoint.names import BASE_CARD, CARD, RECIPE, RECORD, is_processor_file, is_tokenizer_file
from workbench.checkpoint.side_files import (
    Files,
    content_of,
    json_bytes,
    left_out,
    read_files,
    side_files,
    without_local_paths,
    write_files,
)
from workbench.checkpoint.staging import staged
from workbench.data.encoder import load_named_tokenizer
from workbench.engine.private import published, steps_alone
from workbench.errors import DataError, Notice, some

FORMAT_VERSION = 1
"""Of the run record."""
BASE_CARD_LINK = f" The original's card is [{BASE_CARD}]({BASE_CARD})."
_OF_ONE_FORM = re.compile(rb"^- (Read by|Tensor-parallel sizes): .*\n", re.MULTILINE)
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
        return cls._of(side_files(folder), folder, [folder] if folder else [])

    @classmethod
    def of_model(cls, model: nn.Module, record: bytes | None) -> "Inputs":
        """`record` is that of the model's checkpoint, which says so if the weights have changed since their run."""
        from workbench.models.live import origin_of, side_files_of, source_folders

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
        """The tokenizer or processor that a call was given takes the place of the source's."""
        if given is None:
            return self
        own = without_local_paths(_files_of_tokenizer(given))
        kinds = [kind for kind in (is_tokenizer_file, is_processor_file) if any(map(kind, own))]
        kept = {name: file for name, file in self.files.items() if not any(kind(name) for kind in kinds)}
        return replace(self, files=kept | own)

    def stored_as(self, **storage: Any) -> "Inputs":
        """A run's record, for when its weights are written again with these keywords, so that a rerun gives those."""
        record = json.loads(content_of(self.files.get(RECORD, b"{}")))
        if not isinstance(keywords := (record.get("settings") or {}).get("keywords"), dict):
            return self
        files = dict(self.files)
        form = (keywords.get("save_compressed", True) and storage["save_compressed"], storage["sparse_format"])
        if CARD in files and form != (keywords.get("save_compressed", True), keywords.get("sparse_format")):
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
    """A folder with the side files in it, which gets its manifest and becomes `output` on a clean exit.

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


def publishable(files: Files) -> Files:
    """Side files without the paths and the data that other tools and earlier releases wrote into them."""
    files = without_local_paths(files)
    if RECORD in files and (record := _published_record(files.pop(RECORD))):
        files[RECORD] = json_bytes(record)
        if CARD in files and BASE_CARD not in files:
            files[CARD] = content_of(files[CARD]).replace(BASE_CARD_LINK.encode(), b"")
    elif RECIPE in files and (steps := steps_alone(content_of(files.pop(RECIPE)).decode(errors="replace"))):
        files[RECIPE] = steps.encode()
    return files


def _published_record(file: bytes | Path) -> dict[str, Any] | None:
    """None for one that is damaged or from a later release, since nothing says what is private in it."""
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
            found = side_files(folder)
            if own := {name: found[name] for name in found if is_tokenizer_file(name) or is_processor_file(name)}:
                return own | {name: found[name] for name in found if name.startswith("tokeniz")}
        given = load_named_tokenizer(os.fspath(given))
    if not hasattr(given, "save_pretrained"):
        raise DataError(f"tokenizer must be a transformers tokenizer, an id or a folder, not {type(given)}.")
    with tempfile.TemporaryDirectory(prefix="workbench-tokenizer-") as scratch:
        given.save_pretrained(scratch)
        return read_files(Path(scratch))
