"""An output appears whole or not at all: it is written beside its place, and then renamed."""

import ctypes
import errno
import hashlib
import os
import secrets
import shutil
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from workbench.errors import CheckpointError, with_notes_of
from workbench.storage.overwriting import Replacement, check_output
from workbench.storage.side_files import Files
from workbench.storage.source import as_path
from workbench.storage.writer import sync

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_FILE_SUFFIXES = (
    *(".gguf", ".ggml", ".llamafile", ".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".npz", ".h5", ".keras"),
    *(".onnx", ".tflite", ".mlmodel", ".mlpackage", ".nemo", ".engine", ".zip", ".tar", ".gz", ".tgz"),
)


class _BusyError(CheckpointError):
    """Another writer holds the output's lock."""


@contextmanager
def staged(
    output_dir: str | os.PathLike[str],
    *,
    overwrite: bool,
    sources: Iterable[Path] = (),
    ancestors: Collection[str] = (),
    side_files: Files | None = None,
) -> Iterator[Path]:
    """Yield a hidden folder that becomes `output_dir` on a clean exit, and is deleted on any other.

    The keywords are the fields of a `Replacement`.
    """
    output = _resolved(output_dir)
    _require_folder_name(as_path(output_dir))
    replacement = Replacement(overwrite, list(sources), ancestors, side_files or {})
    with _explained(output), _parents(output), _locked(output):
        _recover(output)
        check_output(output, replacement)
        folder = beside(output, "partial")
        folder.mkdir()
        try:
            yield folder
            _finish(folder, output, replacement)
        finally:
            _recover(output)


@contextmanager
def staged_file(output_file: Path, name: str, check: Callable[[Path], None]) -> Iterator[Path]:
    """Yield a hidden folder whose file `name` becomes `output_file` on a clean exit.

    `check` raises if it may not, and is called before and after.
    """
    output = _resolved(output_file)
    with _explained(output), _parents(output), _locked(output):
        _recover(output)
        check(output)
        folder = beside(output, "partial")
        folder.mkdir()
        try:
            yield folder
            check(output)
            sync(folder / name)
            (folder / name).replace(output)
            sync(output.parent)
        finally:
            _recover(output)


def discard_abandoned(output_dir: str | os.PathLike[str]) -> None:
    """Clear away what a killed writer left beside `output_dir`. A writer that is alive is left alone."""
    output = _resolved(output_dir)
    if output.parent.is_dir():
        with suppress(_BusyError), _explained(output), _locked(output):
            _recover(output)


def _resolved(output_dir: str | os.PathLike[str]) -> Path:
    output = Path(os.path.realpath(as_path(output_dir)))
    if not output.name:
        raise CheckpointError(f"{output} cannot be an output folder. Name a new folder inside it.")
    return output


def _require_folder_name(output: Path) -> None:
    if output.suffix.lower() in _FILE_SUFFIXES:
        raise CheckpointError(
            f"{output.name} is the name of a {output.suffix} file, but the output is a folder. "
            f"Name the folder without that suffix, such as {output.stem!r}."
        )


def beside(output: Path, role: str) -> Path:
    """Return the hidden path beside an output for something that belongs to it, such as its lock."""
    encoded = os.fsencode(output.name)
    name = output.name if len(encoded) < 200 else hashlib.sha256(encoded).hexdigest()
    return output.with_name(f".{name}.workbench-{role}")


def _recover(output: Path) -> None:
    replaced = beside(output, "replaced")
    if replaced.exists() and not output.exists():
        replaced.rename(output)
    for leftover in (replaced, beside(output, "partial")):
        shutil.rmtree(leftover, ignore_errors=True)


def _finish(folder: Path, output: Path, replacement: Replacement) -> None:
    try:
        kept = check_output(output, replacement)
    except CheckpointError as error:
        rescued = folder.rename(output.with_name(f"{output.name}-{secrets.token_hex(3)}"))
        raise CheckpointError(f"The output folder changed meanwhile, so the result is in {rescued}. {error}") from None
    for name in kept:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).unlink(missing_ok=True)
        shutil.copy2(output / name, folder / name, follow_symlinks=False)
    for path in (*folder.rglob("*"), folder):
        if not path.is_symlink():
            sync(path)
    if not output.exists():
        folder.rename(output)
    else:
        shutil.copymode(output, folder)
        if not _exchange(folder, output):
            # Between these two steps there is no output; `_recover` then puts the old one back.
            output.rename(beside(output, "replaced"))
            folder.rename(output)
    sync(output.parent)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, if the system and the file system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return bool(rename and rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0)


@contextmanager
def _locked(output: Path) -> Iterator[None]:
    path = beside(output, "lock")
    lock = FileLock(path, thread_local=False)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise _BusyError(f"Another run is writing {output}. Wait for it, or choose another folder.") from None
    try:
        yield
    finally:
        with suppress(OSError):
            path.unlink()
        lock.release()


@contextmanager
def _parents(output: Path) -> Iterator[None]:
    """Make the folders above the output, and take the new ones away again if nothing came of them."""
    missing = [parent for parent in output.parents if not parent.exists()]
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        yield
    finally:
        for parent in missing:
            with suppress(OSError):
                parent.rmdir()


@contextmanager
def _explained(output: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Free some space, or choose another disk." if is_full else "Check the path and its permissions."
        cause = f"{error.strerror} ({error.filename})" if error.filename else error.strerror or error
        raise with_notes_of(error, CheckpointError(f"Cannot write {output}: {cause}. {remedy}")) from error
