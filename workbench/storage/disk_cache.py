"""The cache of tensors that runs share. It has a size limit, and what was used longest ago goes first.

An entry is a zip file of records, each some JSON with tensors. It gets its name only once it is whole, and zip's
checksums show any later damage, so kills and other runs need no lock. Nothing here ever fails a run.
"""

import json
import os
import secrets
import shutil
import time
import zipfile
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from workbench.display import Summarised, Summary
from workbench.storage.cache import cache_folder
from workbench.storage.lazy import SLICE_BYTES, flattened, in_memory
from workbench.units import format_size, parse_size

SIZE_VARIABLE = "WORKBENCH_CACHE_SIZE"
_MOST_BYTES, _SHARE_OF_DISK = 100_000_000_000, 0.2
_SMALL_RESULTS = ("sensitivity-*.json", "quality-*.json", "answers-*.jsonl")

Record = tuple[Any, Mapping[str, torch.Tensor]]
AddRecord = Callable[[Any, Mapping[str, torch.Tensor]], None]


class Miss(Exception):
    """An entry is gone or damaged."""


class DiskCache(Summarised):
    """What earlier runs have kept for later ones, as it stands when this is made. `limit` is 0 if it is off."""

    def __init__(self, spared: int = 0) -> None:
        """It leaves `spared` bytes of the disk free."""
        self.folder = cache_folder() / "tensors"
        self._opened = time.time()
        self._oldest_first = deque(sorted(_files(self.folder)))
        self._names = {name for _, _, name in self._oldest_first}
        self.bytes = sum(size for _, size, _ in self._oldest_first)
        room = self.bytes + _free_bytes(self.folder)
        self.limit = max(min(_chosen_limit(min(int(_SHARE_OF_DISK * room), _MOST_BYTES)), room - spared), 0)

    def __contains__(self, key: str) -> bool:
        return f"{key}.zip" in self._names

    def claim(self, key: str) -> None:
        """Count an entry as just used, so that it is the last to go."""
        with suppress(OSError):
            os.utime(self.folder / f"{key}.zip", (now := time.time(), now))

    def read(self, key: str) -> Iterator[Record]:
        """Yields an entry's records, on the CPU. It may raise Miss after some of them."""
        self.claim(key)
        try:
            with zipfile.ZipFile(self.folder / f"{key}.zip") as entry:
                for number, (about, specs) in enumerate(json.loads(entry.read(key))):
                    yield about, {name: _read(entry, f"{number}.{name}", *spec) for name, spec in specs.items()}
        except (OSError, EOFError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile) as error:
            raise Miss(key) from error

    def recall(self, key: str) -> list[Record] | None:
        with suppress(Miss):
            return list(self.read(key))
        return None

    def keep(self, key: str, about: Any, tensors: Mapping[str, torch.Tensor] | None = None) -> None:
        with self.writing(key) as add:
            add(about, tensors or {})

    @contextmanager
    def writing(self, key: str) -> Iterator[AddRecord]:
        """Yields a function that adds a record. If there is no room, or anything fails, there will be no entry."""
        draft = _Draft(self.folder / f"{secrets.token_hex(8)}.partial")

        def add(about: Any, tensors: Mapping[str, torch.Tensor]) -> None:
            if draft.is_good and self._make_room(sum(x.nbytes for x in tensors.values())):
                draft.add(about, tensors)
            else:
                draft.is_good = False

        before = self.bytes
        try:
            yield add
            if size := draft.finish(key):
                self._names.add(f"{key}.zip")
                self.bytes += size - draft.tensor_bytes
            else:
                self.bytes = min(self.bytes, before)
        finally:
            draft.discard()

    def clear(self) -> None:
        """Delete everything that can be computed again, also sensitivities and answers. Runs lose nothing by it."""
        small = [path for pattern in _SMALL_RESULTS for path in self.folder.parent.glob(pattern)]
        for path in (*(self.folder / name for _, _, name in _files(self.folder)), *small):
            path.unlink(missing_ok=True)
        self._oldest_first.clear()
        self._names.clear()
        self.bytes = 0

    @property
    def usage(self) -> str:
        if not self.limit:
            return f"off, with {format_size(self.bytes)} in it" if self.bytes else "off"
        return f"{format_size(self.bytes)} of {format_size(self.limit)} used"

    def summary(self) -> Summary:
        return Summary("The cache", [("Folder", str(self.folder.parent)), ("Size", self.usage)])

    def to_dict(self) -> dict[str, Any]:
        return {"folder": str(self.folder.parent), "bytes": self.bytes, "limit": self.limit}

    def _make_room(self, size: int) -> bool:
        """What has been used since the cache was opened stays, or a run that is too large would evict its own."""
        while size <= self.limit < self.bytes + size and self._oldest_first:
            _, freed, name = self._oldest_first.popleft()
            with suppress(OSError):
                if (self.folder / name).stat().st_mtime >= self._opened:
                    continue
                (self.folder / name).unlink()
            self._names.discard(name)
            self.bytes -= freed
        fits = self.bytes + size <= self.limit
        self.bytes += size * fits
        return fits


def cache() -> DiskCache:
    """The cache of what runs have computed: its `.bytes` and `.limit`, and `.clear()` to empty it."""
    return DiskCache()


def trim_cache() -> None:
    """Come back under the limit, which may be new, or which runs side by side may have passed together."""
    DiskCache()._make_room(0)


class _Draft:
    """An entry that is being written."""

    def __init__(self, path: Path) -> None:
        self._path, self._index, self.tensor_bytes = path, list[Any](), 0
        self._zip: zipfile.ZipFile | None = None
        self.is_good = True

    def add(self, about: Any, tensors: Mapping[str, torch.Tensor]) -> None:
        self.is_good = False
        with suppress(OSError):
            if not self._zip:
                # Hessians and hidden states say something of the user's data.
                self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._zip = zipfile.ZipFile(self._path, "w")
            for name, tensor in tensors.items():
                with self._zip.open(f"{len(self._index)}.{name}", "w", force_zip64=True) as member:
                    for part in in_memory(tensor).slices() if tensor.nbytes else ():
                        member.write(flattened(part).view(torch.uint8).numpy().data)
                self.tensor_bytes += tensor.nbytes
            specs = {name: (str(x.dtype).removeprefix("torch."), x.shape) for name, x in tensors.items()}
            self._index.append((about, specs))
            self.is_good = True

    def finish(self, key: str) -> int:
        """Returns the entry's size, or 0 if there is none."""
        if self.is_good and self._zip:
            with suppress(OSError):
                self._zip.writestr(key, json.dumps(self._index))
                self._zip.close()
                return self._path.replace(self._path.with_name(f"{key}.zip")).stat().st_size
        return 0

    def discard(self) -> None:
        with suppress(OSError, ValueError):
            if self._zip:
                self._zip.close()
        with suppress(OSError):
            self._path.unlink()


def _read(entry: zipfile.ZipFile, member: str, dtype: str, shape: list[int]) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
    with entry.open(member) as file:
        parts = tensor.view(-1).view(torch.uint8).split(SLICE_BYTES)
        if sum(file.readinto(part.numpy().data) for part in parts) != tensor.nbytes or file.read():  # type: ignore[attr-defined]
            raise EOFError(member)
    return tensor


def _files(folder: Path) -> Iterator[tuple[float, int, str]]:
    """The time, size and name of each entry, and of each draft that a kill has left."""
    with suppress(OSError), os.scandir(folder) as files:
        for file in files:
            with suppress(OSError):
                if file.name.endswith((".zip", ".partial")):
                    yield (status := file.stat()).st_mtime, status.st_size, file.name


def _free_bytes(folder: Path) -> int:
    for place in (folder, *folder.parents):
        with suppress(OSError):
            return shutil.disk_usage(place).free
    return 0


def _chosen_limit(usual: int) -> int:
    text = os.environ.get(SIZE_VARIABLE, "").strip()
    if text.lower() in ("0", "off"):
        return 0
    return parse_size(text, SIZE_VARIABLE) if text else usual
