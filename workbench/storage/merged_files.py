"""The side files of a model that is merged from an adapter and its base, and a folder that shows them together."""

import atexit
import hashlib
import json
import os
import shutil
import tempfile
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

from workbench.errors import CheckpointError
from workbench.storage.side_files import (
    CONFIG,
    MAIN_TOKENIZER_FILES,
    TEMPLATES,
    Files,
    content_of,
    is_licence,
    is_tokenizer_file,
    json_bytes,
    side_files,
    without_run,
    write_files,
)
from workbench.storage.source import carried_files

_TOKENIZER_CONFIG, _TEMPLATE = "tokenizer_config.json", "chat_template.jinja"


def merged_side_files(adapter: Path, base: Path) -> Files:
    """Return the adapter's files, and the base's for what it lacks. A vocabulary or a template is never mixed."""
    own, inherited = without_run(side_files(adapter)), without_run(carried_files(base))
    has_template = any(map(_is_template, own)) or _inner_template(own) is not None
    if has_template:
        inherited = {name: file for name, file in inherited.items() if not _is_template(name)}
    elif _TOKENIZER_CONFIG in own and isinstance(template := _inner_template(inherited), str):
        inherited.setdefault(_TEMPLATE, template.encode())
    if any(map(_is_vocabulary, own)):
        inherited = {
            name: file for name, file in inherited.items() if _is_template(name) or not is_tokenizer_file(name)
        }
    for name in [name for name in own if is_licence(name) and name in inherited]:  # Both licences bind the result.
        if content_of(own[name]) != content_of(inherited[name]):
            own[f"ADAPTER_LICENSE{Path(name).suffix}"] = own.pop(name)
    return inherited | own


def _is_template(name: str) -> bool:
    return name in (_TEMPLATE, "chat_template.json") or name.startswith(f"{TEMPLATES}/")


def _is_vocabulary(name: str) -> bool:
    return name != _TOKENIZER_CONFIG and any(fnmatchcase(name, pattern) for pattern in MAIN_TOKENIZER_FILES)


def _inner_template(files: Files) -> Any:
    with suppress(KeyError, ValueError, RecursionError, TypeError):
        return json.loads(content_of(files[_TOKENIZER_CONFIG]))["chat_template"]
    return None


def side_folder(files: Files, config: dict[str, Any]) -> Path:
    """Return a folder of links to the files, for loaders that take only a folder. It lasts as long as the process."""
    files = files | {CONFIG: json_bytes(config)}
    try:
        folder = _root() / hashlib.sha256(repr(sorted(files.items())).encode()).hexdigest()[:20]
        if not folder.exists():
            _root().mkdir(mode=0o700, exist_ok=True)  # The system may have cleared it.
            draft = Path(tempfile.mkdtemp(dir=_root()))
            for name, file in files.items():
                _link(draft, name, file)
            with suppress(OSError):  # Another thread may have been first.
                draft.rename(folder)
    except OSError as error:
        place = tempfile.gettempdir()
        raise CheckpointError(f"Cannot write to {place}: {error.strerror}. Set TMPDIR to another folder.") from None
    return folder


def _link(folder: Path, name: str, file: bytes | Path) -> None:
    if isinstance(file, Path):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with suppress(OSError):  # Not every file system has links.
            (folder / name).symlink_to(file)
            return
    write_files(folder, {name: file})


@cache
def _root() -> Path:
    root, owner = Path(tempfile.mkdtemp(prefix="workbench-merged-")), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # A forked worker must leave its parent's files alone.
            shutil.rmtree(root, ignore_errors=True)

    return root
