"""Whether a run's files are still those whose hashes its record lists."""

import os
from pathlib import Path

from workbench.checkpoint.manifest import hashes_of, parse_manifest
from workbench.checkpoint.names import BASE_CARD, CARD, RECORD, is_licence, is_shard_or_index, is_tokenizer_file
from workbench.checkpoint.side_files import read_json, side_files
from workbench.checkpoint.tokenizer_files import tokenizer_fingerprint
from workbench.errors import Notice, some


def changed_files(folder: Path, weights: bool) -> tuple[list[str], list[Notice]]:
    """The problems, and a note on the cards and licences, which are the user's to edit."""
    if not (listed := parse_manifest(folder / RECORD).files):
        return [], []
    wanted = {name: value for name, value in listed.items() if weights or not is_shard_or_index(name)}
    inside = [name for name in wanted if not Path(name).anchor and ".." not in Path(name).parts]
    # A damaged record may list a name that is too long for a file, at which Path.is_file raises.
    found = hashes_of({name: folder / name for name in inside if os.path.isfile(folder / name)})  # noqa: PTH113
    changed = [name for name in wanted if found.get(name) != wanted[name]]

    present = side_files(folder)
    if any(map(is_tokenizer_file, listed)):
        changed += [name for name in present if is_tokenizer_file(name) and name not in listed]
    if any(map(is_tokenizer_file, changed)):
        recorded = read_json(folder / RECORD).get("tokenizer")
        if recorded and recorded == tokenizer_fingerprint(present):  # The same tokenizer, saved again.
            changed = [name for name in changed if not is_tokenizer_file(name)]

    edited = [name for name in changed if name in (CARD, BASE_CARD) or is_licence(name)]
    problems = [
        f"{name} {'is not the file that the run wrote' if name in found or name in present else 'is missing'}, "
        f"according to the hashes in {RECORD}. Restore it, or save the run again to keep the change."
        for name in changed
        if name not in edited
    ]
    return problems, [Notice("note", f"Edited or removed since the run: {some(edited)}.")] if edited else []
