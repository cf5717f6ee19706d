"""The files beside the weights: config, tokenizer, templates, licence and the like."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from workbench.checkpoint.loader_files import entries_of, loader_files
from workbench.checkpoint.local_paths import without_paths
from workbench.checkpoint.model_card import card_metadata
from workbench.checkpoint.names import BASE_CARD, CARD, CONFIG, RECORD, RUN_FILES, is_shard_or_index
from workbench.errors import CheckpointError

Files = dict[str, bytes | Path]
"""By name within a checkpoint's folder: each file's content, or a file that has that content."""


def side_files(folder: Path | None) -> Files:
    """Those that go along with the weights: what loaders read, the licence, and the files that describe a run."""
    if folder is None:
        return {}
    names = loader_files(entries_of(folder), folder.joinpath)
    names += [name for name in RUN_FILES if (folder / name).is_file()]
    # A README may be anyone's notes. One that states a licence was written to go with the model.
    names += [name for name in (CARD, BASE_CARD) if "license" in card_metadata(folder / name)]
    names += [CARD] if RECORD in names and (folder / CARD).is_file() else []
    return {name: folder / name for name in sorted(names)}


def left_out(folder: Path | None, carried: Files) -> list[str]:
    """The files and subfolders of a checkpoint's folder of which nothing is carried, but for hidden ones."""
    used = {CONFIG, "__pycache__", *(name.partition("/")[0] for name in carried)}
    names = sorted(entries_of(folder)("")) if folder else []
    return [name for name in names if name.rstrip("/") not in used and not is_shard_or_index(name)]


def content_of(file: bytes | Path) -> bytes:
    return file if isinstance(file, bytes) else file.read_bytes()


def without_local_paths(files: Files) -> Files:
    """The configs of a tokenizer or a processor may say where it was once loaded from."""
    configs = {name: content_of(file) for name, file in files.items() if name.endswith(CONFIG)}
    return files | {name: _file_without_paths(content) for name, content in configs.items()}


def _file_without_paths(content: bytes) -> bytes:
    """A JSON file that holds no path stays as it is, byte for byte."""
    try:
        stripped = without_paths(config := json.loads(content))
    except (ValueError, RecursionError):
        return content
    return content if stripped == config else json_bytes(stripped)


def write_files(folder: Path, files: Files) -> None:
    """Copy contents only, so that links and read-only modes of a Hub cache do not reach the output."""
    for name, file in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(file, bytes):
            (folder / name).write_bytes(file)
        else:
            shutil.copyfile(file, folder / name)


def read_files(folder: Path) -> Files:
    """Every file of a small folder."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def write_config(folder: Path, config: Mapping[str, Any]) -> None:
    write_json(folder / CONFIG, without_paths(dict(config)))


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_bytes(json_bytes(dict(content)))


def json_bytes(content: object) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}. Check that it is there and is yours.") from None
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON ({error}). Repair it, or download it again.") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} does not hold a JSON object. Repair it, or download it again.")
    return content
