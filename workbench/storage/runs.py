"""The folder in which runs are kept when they are given no other."""

import hashlib
import json
import os
import secrets
import shutil
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from workbench.errors import CheckpointError, Notice, WorkbenchError, some
from workbench.storage.manifest import all_files, read_manifest, unchanged_files
from workbench.storage.side_files import RECORD

RUNS = Path("workbench-runs")
UNFINISHED, MODEL_COPY = "unfinished-", ".model-"
"""The prefixes of a stopped run's folder and of the widget's copy of a loaded model."""
ORIGINAL = "original"
"""What tables of runs call the uncompressed model."""
_OTHERS, _NOTES, _NAME = "others.json", ".notes", "name.txt"
_LONGEST_NAME = 60


def new_run_folder(hidden: bool = False, root: Path = RUNS) -> Path:
    """A name that sorts by time. The folder is not made."""
    return root / f"{'.' * hidden}{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"


def remove_run(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        folder.parent.rmdir()


def remove_written(folder: Path) -> list[str]:
    """Remove the files that Workbench wrote there, unless they have been changed. Returns the names of those left."""
    names = list(all_files(folder)) if folder.is_dir() else []
    ours = unchanged_files(folder, names)
    for name in sorted(ours, key=lambda name: name == RECORD):  # The record goes last, so that a second try works.
        (folder / name).unlink()
    for path in (*sorted(folder.rglob("*"), reverse=True), folder, folder.parent):
        with suppress(OSError):
            path.rmdir()
    return [name for name in names if name not in ours]


def delete_run(folder: Path) -> list[Notice]:
    """Delete a run from ./workbench-runs. The notice names the user's own files, which stay."""
    if folder.parent.name != RUNS.name or folder.is_symlink() or not (folder / RECORD).is_file():
        raise CheckpointError(f"{folder} is not a run in {RUNS}, and no other folder is deleted here. Do so yourself.")
    if not read_manifest(folder).is_unchanged:
        raise CheckpointError(
            f"The record in {folder} has been edited or lists no hashes, so Workbench cannot tell its own files from "
            "yours. Look through the folder, and delete it yourself."
        )
    try:
        left = remove_written(folder)
        forget_notes(folder)
    except OSError as error:
        raise CheckpointError(f"Cannot delete {folder}: {error.strerror}. Check its permissions.") from None
    message = f"The run is deleted. {folder} stays, with the files that you added or changed: {some(left)}."
    return [Notice("warning", message)] if left else []


def kept_runs(root: Path = RUNS) -> list[Path]:
    """The finished runs, oldest first."""
    folders = (path.parent for path in located(root).glob(f"[!.]*/{RECORD}"))
    return sorted(folder.resolve() if folder.is_symlink() else folder for folder in folders)


def located(root: Path = RUNS) -> Path:
    """The absolute path of the folder of runs. It keeps its name even if it is a link, as to a larger disk."""
    return root.absolute().parent.resolve() / root.name


def unfinished_runs(root: Path = RUNS) -> list[Path]:
    return sorted(path.absolute() for path in root.glob(f"{UNFINISHED}*"))


def others(root: Path = RUNS) -> dict[str, str]:
    """The checkpoints from elsewhere that have joined the runs, each with its original."""
    with suppress(OSError, ValueError, RecursionError, KeyError, TypeError, AttributeError):
        listed = json.loads((root / _OTHERS).read_bytes())["checkpoints"]
        return {folder: base for folder, base in listed.items() if isinstance(base, str)}
    return {}


def set_others(listed: Mapping[str, str], root: Path = RUNS) -> None:
    _write(root / _OTHERS, json.dumps({"checkpoints": dict(listed)}, indent=2))


def notes_of(folder: Path, root: Path = RUNS) -> Path:
    """The folder with a run's name and events. It is not in the checkpoint, whose files are hashed and published."""
    folder = folder.absolute() if folder.parent.name == RUNS.name else folder.resolve()
    if folder.parent.name == RUNS.name or folder.parent == root.resolve():
        return folder.parent / _NOTES / folder.name
    return root / _NOTES / hashlib.sha256(os.fsencode(folder)).hexdigest()[:20]


def forget_notes(folder: Path, root: Path = RUNS) -> None:
    remove_run(notes := notes_of(folder, root))
    with suppress(OSError):
        notes.parents[1].rmdir()


def name_of(folder: Path, root: Path = RUNS) -> str:
    """The name that the run was given, or else its folder's."""
    with suppress(OSError, ValueError):
        return (notes_of(folder, root) / _NAME).read_text(encoding="utf-8").strip() or folder.name
    return folder.name


def checked_name(name: str, taken: Collection[str]) -> str:
    """Return a run's name without its stray spaces."""
    name = " ".join(str(name).split())
    if not name or len(name) > _LONGEST_NAME or not name.isprintable():
        raise WorkbenchError(f"A run's name must be a line of 1 to {_LONGEST_NAME} characters.")
    if name in taken or name == ORIGINAL:
        raise WorkbenchError(f"The name {name!r} is taken. Choose another.")
    return name


def free_name(name: str, folder: str | Path | None, root: Path = RUNS) -> str:
    """Return a name for the run in `folder`, checked against those of the other runs on the disk."""
    return checked_name(name, other_names(folder, root))


def other_names(folder: str | Path | None, root: Path = RUNS) -> set[str]:
    own = Path(folder).resolve() if folder else None
    listed = (*kept_runs(root), *map(Path, others(root)))
    return {name_of(other, root) for other in listed if other.resolve() != own}


def numbered_name(name: str, taken: Collection[str]) -> str:
    """Return the name, with a number after it if it is taken."""
    names = (name if number == 1 else f"{name} ({number})" for number in count(1))
    return next(each for each in names if each not in taken and each != ORIGINAL)


def set_name(folder: Path, name: str, root: Path = RUNS) -> None:
    _write(notes_of(folder, root) / _NAME, name)


def _write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        (draft := path.with_name(f".{path.name}")).write_text(text, "utf-8")
        draft.replace(path)
    except OSError as error:
        raise CheckpointError(f"Cannot write {path}: {error.strerror}. Check its permissions.") from None


def used_bytes(folder: Path) -> int:
    """The disk space that a folder takes. A link into a cache counts as the file that it names."""
    total, inside = 0, (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    for path in [folder] if folder.is_file() else inside:
        with suppress(OSError):
            total += path.stat().st_blocks * 512
    return total


@contextmanager
def scratch_folder(purpose: str) -> Iterator[Path]:
    """A temporary folder on the disk, where /tmp is often in memory. Those that killed processes left are deleted."""
    for left in RUNS.glob(f".{purpose}-*"):
        with suppress(Timeout, OSError), FileLock(left / "lock", timeout=0):
            shutil.rmtree(left)
    folder = (RUNS / f".{purpose}-{secrets.token_hex(4)}").absolute()
    try:
        folder.mkdir(parents=True)
        with FileLock(folder / "lock"):
            yield folder
    except OSError as error:
        message = f"Cannot write to {folder.parent}: {error.strerror}. Free some space, or work in another folder."
        raise CheckpointError(message) from error
    finally:
        remove_run(folder)
