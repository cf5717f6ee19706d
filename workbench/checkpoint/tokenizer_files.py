"""What a tokenizer's files mean. transformers writes other bytes each time that it saves the same tokenizer."""

import hashlib
import json
import tempfile
from pathlib import Path
from typing import Any

from workbench.checkpoint.names import is_tokenizer_file
from workbench.checkpoint.side_files import Files, write_files


def read_tokenizer(folder: Path, trust_remote_code: bool = False) -> Any:
    from transformers import AutoTokenizer

    # Where mistral-common is installed it would take over, and its tokenizers have no chat template.
    plain = {"mistral_format": False} if (folder / "tokenizer.json").exists() else {}
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code, local_files_only=True, **plain)


def tokenizer_fingerprint(files: Files) -> str | None:
    """Of its vocabulary, rules, special tokens and templates. None if the files hold none that loads without code."""
    if not (own := {name: file for name, file in files.items() if is_tokenizer_file(name)}):
        return None
    with tempfile.TemporaryDirectory(prefix="workbench-tokenizer-") as folder:
        write_files(Path(folder), own)
        try:
            tokenizer = read_tokenizer(Path(folder))
            rules = json.loads(tokenizer.backend_tokenizer.to_str())
        except Exception:  # Each tokenizer class fails in its own way.
            return None
    meaning = [rules | {"truncation": None, "padding": None}, tokenizer.special_tokens_map, tokenizer.chat_template]
    return hashlib.sha256(json.dumps(meaning, sort_keys=True, default=str).encode()).hexdigest()[:20]
