"""The processor with which a model turns images and sound into its inputs."""

from pathlib import Path
from typing import Any

from workbench.errors import DataError, first_line
from workbench.storage.side_files import is_processor_file


def has_processor(folder: Path | None) -> bool:
    return folder is not None and any(is_processor_file(path.name) for path in folder.glob("*.json"))


def load_processor(config: Any, folder: Path | None, trust_remote_code: bool = False) -> Any:
    """The one in a model's folder, or None if there is none."""
    from transformers import PROCESSOR_MAPPING, AutoProcessor

    if not has_processor(folder):
        return None
    try:
        kind = PROCESSOR_MAPPING.get(type(config), None)
        loader = without_video(kind) if kind and kind.get_attributes()[-1] == "video_processor" else AutoProcessor
        return loader.from_pretrained(folder, trust_remote_code=trust_remote_code, local_files_only=True)
    except Exception as error:  # Each processor class fails in its own way.
        remedy = "Repair its files, or pass processor=."
        if isinstance(error, ImportError):
            remedy = "Run: pip install 'compression-workbench[media]' torchvision"
        raise DataError(f"The model's processor cannot be loaded ({first_line(error)}). {remedy}") from error


def without_video(kind: Any) -> Any:
    """No row has a video, and the part of a processor that reads one needs torchvision."""
    attributes = kind.get_attributes()[:-1]
    return type(kind.__name__, (kind,), {"get_attributes": classmethod(lambda _: attributes)})
