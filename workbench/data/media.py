"""Images and sound in a row: recognising them however they are given, and decoding them."""

import base64
import io
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from workbench.errors import DataError, first_line

SUFFIXES = {
    **dict.fromkeys((".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif"), "image"),
    **dict.fromkeys((".wav", ".flac", ".mp3", ".ogg", ".opus", ".aiff"), "audio"),
}
WORDS = {"image": "an image", "audio": "sound", "video": "a video"}
_PART_KINDS = {"image_url": "image", "input_image": "image", "input_audio": "audio", "audio_url": "audio"}
_PART_KINDS |= {kind: kind for kind in WORDS} | {"video_url": "video"}
_ADDRESS = re.compile(r"(?!file:)[a-z][a-z0-9+]+://", re.IGNORECASE)
_LONGEST_CLIP_SECONDS = 600


@dataclass(frozen=True, eq=False)
class Attachment:
    """An image or a sound, which is decoded only when it is used."""

    kind: str
    source: Any = field(repr=False)
    """A Path, a file's bytes, a PIL image, an array, or a mapping with a sound's `array` and `sampling_rate`."""
    where: str

    @classmethod
    def of(cls, kind: str, value: Any, where: str, folder: Path | None = None) -> "Attachment":
        """A relative path is looked for in `folder` first. No address is ever fetched."""
        if isinstance(value, Mapping) and value.get("array") is None:
            keys = ("bytes", "path", "url", "data", "base64")
            key = next((key for key in keys if value.get(key) is not None), "")
            value = f"data:,{value[key]}" if key in ("data", "base64") else value.get(key)
        if isinstance(value, str) and value.startswith("data:"):
            try:
                value = base64.b64decode(value.rpartition(",")[2])
            except ValueError:
                raise DataError(f"{where}: its {kind} is not valid base64.") from None
        elif is_address(value):
            raise DataError(f"{where} gives {WORDS[kind]} by its address. Download it, and give its path.")
        elif isinstance(value, str | os.PathLike):
            value = _existing(os.fspath(value).strip().removeprefix("file://"), folder, where)
        return cls(kind, value, where)

    def image(self) -> Any:
        """In RGB and upright, with white behind what is transparent."""
        module, operations = _library("PIL.Image"), _library("PIL.ImageOps")
        try:
            image = self.source
            if isinstance(image, Path | bytes):
                image = module.open(self._file())
            elif not isinstance(image, module.Image):
                image = module.fromarray(np.asarray(image))
            image = operations.exif_transpose(image).convert("RGBA")
            return module.alpha_composite(module.new("RGBA", image.size, "white"), image).convert("RGB")
        except Exception as error:  # Each of Pillow's decoders fails in its own way.
            raise self._unreadable(error) from None

    def sound(self, rate: int) -> np.ndarray:
        """One channel at this sampling rate. A bare array is taken to have it already."""
        reader, resampler = _library("soundfile"), _library("soxr")
        try:
            if isinstance(self.source, Path | bytes):
                with reader.SoundFile(self._file()) as file:
                    if file.frames > _LONGEST_CLIP_SECONDS * file.samplerate:
                        raise ValueError(f"it is longer than the limit of {_LONGEST_CLIP_SECONDS} seconds")
                    values, own_rate = file.read(dtype="float32"), file.samplerate
            elif isinstance(self.source, list | tuple) or hasattr(self.source, "ndim"):
                values, own_rate = np.asarray(self.source), rate
            else:
                values, own_rate = np.asarray(self.source["array"]), self.source["sampling_rate"]
            if values.dtype.kind == "i":
                values = values / (2.0 ** (8 * values.itemsize - 1) if values.itemsize < 8 else 2.0**15)
            values = values.astype(np.float32)
            if not values.size or not np.isfinite(values).all():
                raise ValueError("it is empty, or holds NaN")
            values = values.mean(int(np.argmin(values.shape))) if values.ndim == 2 else values
            return values if own_rate == rate else np.asarray(resampler.resample(values, own_rate, rate))
        except Exception as error:  # A decoder may raise anything at a damaged file.
            raise self._unreadable(error) from None

    def _file(self) -> io.BytesIO:
        return io.BytesIO(self.source.read_bytes() if isinstance(self.source, Path) else self.source)

    def _unreadable(self, error: Exception) -> DataError:
        name = self.source.name if isinstance(self.source, Path) else f"its {self.kind}"
        reason = re.sub(r" ?<_io\.\w+ object at \w+>", "", first_line(error))
        return DataError(f"{self.where}: {name} cannot be read ({reason}). Replace it, or remove the row.")


def kind_of_part(part: Any) -> str | None:
    """Returns which medium a part of a message holds, or None if it is text."""
    if not isinstance(part, Mapping):
        return None
    if part.get("type") is None:
        return next((kind for name, kind in _PART_KINDS.items() if part.get(name) is not None), None)
    return _PART_KINDS.get(str(part["type"]))


def value_of_part(part: Mapping[str, Any]) -> Any:
    """It is None for a part that only marks the place of something in another column."""
    if inside := [part[name] for name in _PART_KINDS if part.get(name) is not None]:
        return inside[0]
    return part if any(part.get(key) is not None for key in ("bytes", "path", "url", "base64")) else None


def kind_of_value(value: Any) -> str | None:
    """Returns which medium a value is by its own look: a PIL image, or the name of a file."""
    if type(value).__module__.startswith("PIL."):
        return "image"
    if not isinstance(value, str | os.PathLike) or len(name := os.fspath(value).strip()) > 4096 or "\n" in name:
        return None
    return SUFFIXES.get(os.path.splitext(name)[1].lower())  # noqa: PTH122 (It takes any text.)


def is_address(value: Any) -> bool:
    return isinstance(value, str) and bool(_ADDRESS.match(value.strip()))


def _existing(name: str, folder: Path | None, where: str) -> Path:
    for spelling in dict.fromkeys((name, name.replace("\\", "/"))):
        own = Path(os.path.expanduser(spelling))  # noqa: PTH111 (It never raises.)
        for path in (folder / own, own) if folder else (own,):
            if os.path.isfile(path):  # noqa: PTH113 (It never raises.)
                return path.absolute()
    raise DataError(f"{where}: there is no file {name[:200]!r}. Give its path from the data file's folder.")


def _library(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise DataError(
            f"Images and sound need {name.partition('.')[0]}, which is not installed. "
            "Run: pip install 'compression-workbench[media]'"
        ) from None
