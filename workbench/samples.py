"""What a model is given: samples of token ids, each perhaps with images, sound or an encoder's input beside it."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Self

import torch

Tensors = Mapping[str, torch.Tensor]
RowKind = Literal["text", "passage", "labelled", "pair", "masked", "translation", "speech"]


@dataclass(frozen=True, eq=False)
class Extras:
    """One sample's further inputs, such as `pixel_values`, by the model's keywords and as a batch of one."""

    read: Callable[[], Tensors]
    """It may make them anew each time, since an image takes far less memory as a file."""
    digest: bytes
    has_media: bool = False
    encoder_positions: int = 0
    """The length of the sequence that they become in an encoder."""
    tower_positions: int = 0
    """About how many patches or frames they are to a tower."""

    @classmethod
    def of(cls, tensors: Tensors, read: Callable[[], Tensors] | None = None, **facts: Any) -> Self:
        """With `read`, which must give the same again, the tensors are not kept."""
        digest = hashlib.sha256()
        for name, tensor in sorted(tensors.items()):
            digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
            digest.update(tensor.contiguous().flatten().view(torch.uint8).numpy().data)
        return cls(read or partial(dict, tensors), digest.digest(), **facts)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets the tensors, since a processor may not pickle."""
        return Extras, tuple((vars(self) | {"read": partial(dict, self.read())}).values())


@dataclass(frozen=True, eq=False)
class Sample:
    """One row, never padded."""

    ids: torch.Tensor
    """A vector of int64. For a model that writes text from an encoder's output, these are the decoder's."""
    extras: Extras | None = None
    is_cut: bool = False
    """Whether the end of its row was dropped, and is in no other sample."""

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def has_media(self) -> bool:
        return bool(self.extras and self.extras.has_media)

    @property
    def content(self) -> bytes:
        """It is equal for two samples if they give the model the same."""
        return self.ids.numpy().astype("<i8").tobytes() + (self.extras.digest if self.extras else b"")

    def alone(self) -> "Samples":
        return Samples(self.ids[None], self.extras)


@dataclass(frozen=True, eq=False)
class Samples:
    """Samples of one length that go through a model together. One that has extras goes alone."""

    ids: torch.Tensor
    extras: Extras | None = None

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def has_media(self) -> bool:
        return bool(self.extras and self.extras.has_media)

    @property
    def positions(self) -> int:
        """How many hidden states they have in all, at a block where they have most."""
        return max(self.ids.numel(), self.extras.encoder_positions if self.extras else 0)

    def part(self, start: int, stop: int) -> "Samples":
        return Samples(self.ids[start:stop], self.extras)


def hash_of(batches: Sequence[Samples]) -> str:
    """Run records hold it, so its value must never change."""
    content = b"".join(x.ids.numpy().tobytes() + (x.extras.digest if x.extras else b"") for x in batches)
    lengths = [x.ids.shape[1] for x in batches for _ in range(len(x))]
    return hashlib.sha256(content + repr(lengths).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class RowForm:
    """What a model's task makes of a row of data."""

    kind: RowKind = "text"
    """Running text; a passage to embed; one text or two to label; two to score; one with gaps to fill; or the input
    of an encoder, as text or sound, with the text that a decoder writes for it."""
    media: frozenset[str] = frozenset()
    """Those of "image" and "audio" that the model takes."""
    placeholders: frozenset[int] = frozenset()
    """The token ids whose places a tower's outputs take."""
    keywords: frozenset[str] = frozenset()
    """The arguments of the model's forward."""
    decoder_start: int | None = None
    encoder_positions: int = 0
    """Those of an encoder whose input has a fixed length."""
    has_languages: bool = False
    """Whether the decoder is told which language it hears."""
    prompt: str = ""
    """What the model's usual loader puts before each text."""
    lowercases: bool = False

    @property
    def is_by_row(self) -> bool:
        """Whether the model reads a row as a whole, so that it cannot be given any stretch of a text."""
        return self.kind in ("passage", "labelled", "pair", "masked")
