"""The formats that an output can be saved in, and the keywords that choose one."""

from workbench.errors import WorkbenchError
from workbench.formats.bitmask import Bitmask
from workbench.formats.compressed_tensors.format import Dense
from workbench.formats.interface import Format
from workbench.formats.reading import WORKING_FORMAT, plain_contents
from workbench.storage.source import Checkpoint

FORMATS: dict[str, Format] = {"packed": WORKING_FORMAT, "dense": Dense(), "bitmask": Bitmask()}


def format_for(save_compressed: bool, sparse_format: str | None) -> Format:
    """Return the format that these keywords of `wb.save` and `wb.oneshot` ask for."""
    check_options(save_compressed, sparse_format)
    return FORMATS[sparse_format or ("packed" if save_compressed else "dense")]


def check_options(save_compressed: bool, sparse_format: str | None) -> None:
    if sparse_format not in (None, "bitmask"):
        raise WorkbenchError(f"sparse_format={sparse_format!r} is unknown. Pass 'bitmask', or leave it out.")
    if sparse_format and not save_compressed:
        raise WorkbenchError(
            "save_compressed=False writes dense weights, which have no sparse_format. Drop one of them."
        )


def plain_bytes(checkpoint: Checkpoint) -> int:
    """Return the size that the checkpoint's tensors would have if they were not compressed."""
    return sum(tensor.nbytes for tensor in plain_contents(checkpoint).tensors.values())
