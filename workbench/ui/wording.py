"""The library's messages, reworded to name the widget's controls in place of Python's keywords."""

import re

from workbench.planning.runtimes import TITLES

FIELDS = {
    "model": "Made from",
    "base": "Model",
    "revision": "Revision",
    "base_model": "Base model",
    "device": "Device",
    "max_memory": "RAM limit",
    "distill_teacher": "Teacher",
    "runtime": "Loaded by",
    "dataset": "Calibration data",
    "num_calibration_samples": "Rows",
    "max_seq_length": "Tokens per row",
    "dataset_config_name": "Configuration",
    "splits": "Split",
    "text_column": "Text column",
    "max_new_tokens": "New tokens",
    "max_shard_size": "Largest shard",
    "sparse_format": "Format",
    "size": "Budget",
    "bits": "Budget",
    "evaluation_tokens": "Held-out tokens",
    "tasks": "Tasks",
    "scoring": "Scoring",
    "max_kl": "Most KL",
    "memory": "Card memory",
    "context": "Context",
    "kv_cache_dtype": "Cache type",
    "tensor_parallel_size": "GPUs",
    "program": "Program",
}
CHECKBOXES = {
    "trust_remote_code": "Run the model's own code",
    "concatenate_data": "Join the rows",
    "shuffle_calibration_samples": "Shuffle",
    "evaluate": "Measure quality",
    "cache": "Use the cache",
    "chat": "As chat messages",
    "overwrite": "Overwrite",
    "include_rows": "Quote my rows",
}
"""The label of each keyword's control. The panels take theirs from here."""
_LABELS = FIELDS | CHECKBOXES

_PHRASES = {
    r"Give it a recording, with audio=": "Give it a “Recording”",
    r",? or (combine several|build the text) with preprocessing_func": "",
    r"pass remove_columns=\[.*?\] or name the text's column": "choose a “Text column”",
    r"Leave dataset out \(or pass dataset='builtin'\)": "Empty “Calibration data”",
    r"\bdataset takes (a path, a Hub id \(owner/name\)), a list of texts,": r"“Calibration data” takes \1,",
    r"sparse_format='bitmask' leaves": "Saving with “Format” set to Bitmask leaves",
    r"^splits does not": "“Split” does not",
    r"dataset= \(--dataset\)": "“Calibrated on”",
    r"Pass resume=False \(--no-resume\) to start over": "Press “Start over”",
    r" Call `.wait\(\)` or `.stop\(\)` first": " Wait, or press “Stop”",
}
_QUOTED = r"""(?<!\w)'[^']*'(?!\w)|"[^"]*\""""
_KEYWORD = re.compile(
    rf"{_QUOTED}|(?P<verb>\b(?:[Pp]ass|[Ss]et|[Uu]se|[Ww]rite|[Gg]ive) )?(?<![\w/.(-])(?P<name>{'|'.join(_LABELS)})"
    rf"(?:(?P<equals>=)(?P<value>{_QUOTED}|\.\.\.|\[[^\]]*\]|-?[\w.]*\w)?|(?![\w/:-]|\.\w))(?: \(--[\w-]+\))?"
)


def for_the_widget(message: str) -> str:
    """What the message quotes is the user's own text, and stays as it is. So do keywords that have no control."""
    for phrase, replacement in _PHRASES.items():
        message = re.sub(phrase, replacement, message)
    message = re.sub(r"(runtime='\w+' or )'(\w+)'", lambda x: x[1] + TITLES.get(x[2], x[2]), message)
    return _KEYWORD.sub(_reworded, message)


def _reworded(match: re.Match[str]) -> str:
    name, value, verb = match["name"], match["value"], match["verb"] or ""
    if not name or not (match["equals"] or "_" in name):  # Such as "device", as an ordinary word.
        return match[0]
    label = f"“{_LABELS[name]}”"
    if value in (None, "..."):
        return verb + label + "." * (value is not None and match.end() == len(match.string))
    if name == "runtime":
        value = TITLES.get(value.strip("'"), value)
    if name in CHECKBOXES and value in ("True", "False"):
        action = "tick" if value == "True" else "untick"
        words = f"{action} {label}" if verb else f"{label} {action}ed"
    elif verb:
        words = f"set {label} to {value}"
    elif match.string[: match.start()].lower().endswith("with "):
        words = f"{label} set to {value}"
    else:
        words = f"{label} ({value})"
    return words[0].upper() + words[1:] if verb.istitle() else words
