"""Feed our parsers damaged forms of good inputs, for a bounded time and under a memory cap.

python -m tests.release.fuzz [--seconds N] [PARSER ...]
"""

import argparse
import copy
import faulthandler
import json
import resource
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import chdir
from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil
import yaml
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import workbench as wb
from workbench.data.splits import parse_splits
from workbench.recipe.draft import Draft
from workbench.recipe.sources import presets
from workbench.storage.shards import read_shard
from workbench.units import parse_size

STORED = Path(__file__).with_name("format-1")
MORE_MEMORY, SECONDS_FOR_A_BATCH = 2**30, 120

_PIECES = [
    *"\t\n :-,[]{}&*!|>'\"#%?\\/.+\0\x85\u2028\ud800²٣",
    "!!",
    "&a ",
    "*a",
    "<<: ",
    "---\n",
    "1e999",
    "9" * 5000,
    "[" * 3000,
]
_ODD = [None, True, 0, -1, 0.5, 2**31, 2**63, 10**400, 1e308, "", "..", "/", "x" * 300, "\ud800", "\0", "re:(", "2:4"]
_values = st.recursive(
    st.sampled_from(_ODD) | st.floats() | st.integers() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=3,
)


@st.composite
def edited(draw, texts):
    text = draw(st.sampled_from(texts))
    for _ in range(draw(st.integers(1, 4))):
        place, new = draw(st.integers(0, len(text))), draw(st.sampled_from(_PIECES) | st.text(max_size=3))
        text = text[:place] + new + text[place + draw(st.integers(0, 8)) :]
    return text


def _places(value):
    for key in value if isinstance(value, dict) else range(min(len(value), 2)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])


@st.composite
def rearranged(draw, documents):
    """Draw the JSON of a document in which some values are replaced or removed."""
    document = copy.deepcopy(draw(st.sampled_from(documents)))
    for _ in range(draw(st.integers(1, 2))):
        if places := list(_places(document)):
            parent, key = places[draw(st.integers(0, len(places) - 1))]
            parent[key] = draw(_values)
            if draw(st.integers(0, 7)) == 7:
                del parent[key]
    return json.dumps(document)


def _damaged_json(texts):
    return rearranged([json.loads(text) for text in texts]) | edited(texts)


def _damaged_yaml(texts):
    return edited(texts) | rearranged([yaml.safe_load(wb.Recipe.load(text).to_yaml()) for text in texts])


def _damaged_value(texts):
    return edited(texts) | _values


def _encoded(text):
    return text.encode("utf-8", "surrogatepass")


def stored_with(name, text):
    """Copy the stored checkpoint into the current folder, with `text` as one of its files."""
    folder = Path(shutil.copytree(STORED, "checkpoint", dirs_exist_ok=True))
    (folder / name).write_bytes(_encoded(text))
    return folder


def _refusals(*calls):
    """Make every call, and return the WorkbenchErrors that they raise."""
    errors = []
    for call in calls:
        try:
            call()
        except wb.WorkbenchError as error:
            errors.append(error)
    return errors


def read_recipe(text):
    return _refusals(lambda: wb.Recipe.load(text).to_yaml(), lambda: Draft.read(text))


def read_size(text):
    return _refusals(lambda: parse_size(text))


def read_splits(text):
    return _refusals(lambda: parse_splits(text))


def read_index(text):
    folder = stored_with("model.safetensors.index.json", text)
    return _refusals(lambda: str(wb.verify(folder, architecture=False)), lambda: wb.Result(folder))


def read_header(text):
    header, path = _encoded(text), Path("shard.safetensors")
    path.write_bytes(len(header).to_bytes(8, "little") + header + _shard()[1])
    return _refusals(lambda: [tensor.read() for tensor in read_shard(path).values()])


def read_record(text):
    def look():
        result = wb.Result(folder)
        return result.layers, result.experts, result.stages, result.history, str(result), result._repr_html_()

    folder = stored_with("workbench.json", text)
    return _refusals(
        look, lambda: wb.compare([folder], measure=False)._repr_html_(), lambda: wb.verify(folder, architecture=False)
    )


@cache
def _shard():
    """Return a stored shard's header, and the bytes of its tensors."""
    content = min(STORED.glob("*.safetensors")).read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    return content[8:end].decode(), content[end:]


def _stored(name):
    return (STORED / name).read_text()


class Parser(NamedTuple):
    read: Callable
    good_inputs: list[str]
    damaged: Callable
    """Makes a Hypothesis strategy from the good inputs."""


_RECIPES = [*(preset.text for preset in presets().values()), _stored("recipe.yaml")]
PARSERS = {
    "recipe": Parser(read_recipe, _RECIPES, _damaged_yaml),
    "size": Parser(read_size, ["5GB", "1.5 MiB", "120000"], _damaged_value),
    "splits": Parser(read_splits, ["train[:10%]+test[5:9]"], _damaged_value),
    "index": Parser(read_index, [_stored("model.safetensors.index.json")], _damaged_json),
    "header": Parser(read_header, [_shard()[0]], _damaged_json),
    "record": Parser(read_record, [_stored("workbench.json")], _damaged_json),
}


def batch(name, count, is_seeded):
    """Raise, with the input, if anything but a WorkbenchError comes out. Shrinking it would overrun the time."""
    parser = PARSERS[name]
    quiet = {"database": None, "deadline": None, "suppress_health_check": list(HealthCheck)}

    @settings(max_examples=count, derandomize=is_seeded, phases=[Phase.generate], **quiet)
    @given(parser.damaged(parser.good_inputs))
    def attempt(text):
        parser.read(text)

    with tempfile.TemporaryDirectory() as folder, chdir(folder), warnings.catch_warnings(action="ignore"):
        attempt()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parsers", nargs="*", metavar="PARSER", help=", ".join(PARSERS))
    parser.add_argument("--seconds", type=float, default=60, help="for each parser")
    args = parser.parse_args()
    batch("record", 1, True)  # The libraries are loaded before the cap is set.
    cap = psutil.Process().memory_info().vms + MORE_MEMORY
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    for name in args.parsers or PARSERS:
        end, count = time.monotonic() + args.seconds, 0
        while time.monotonic() < end:
            faulthandler.dump_traceback_later(SECONDS_FOR_A_BATCH, exit=True)
            batch(name, 300, False)
            count += 300
        print(f"{name}: {count:,} inputs, and nothing but WorkbenchError", flush=True)


if __name__ == "__main__":
    main()
