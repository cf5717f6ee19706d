"""Reading the YAML at the top of a model card."""

import re
from pathlib import Path
from typing import Any

import yaml


def card_metadata(card: Path) -> dict[str, Any]:
    """Empty if there is no such file, or it has none that can be read."""
    text = card.read_text(encoding="utf-8-sig", errors="replace") if card.is_file() else ""
    header = re.match(r"\s*---\n(.*?)\n---", text, re.DOTALL)
    try:
        metadata = yaml.safe_load(header[1]) if header else None
    except (yaml.YAMLError, ValueError, RecursionError):
        return {}
    return metadata if isinstance(metadata, dict) else {}
