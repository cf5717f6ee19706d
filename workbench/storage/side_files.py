"""The files beside the weights (config, tokenizer, templates, licence): which ones a loader reads, and copying them."""

import ast
import hashlib
import json
import os
import posixpath
import re
import shutil
import tempfile
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import Any, TypeVar

import yaml

from workbench.errors import CheckpointError

CONFIG = "config.json"
SAFETENSORS = "model.safetensors"
PICKLE = "pytorch_model.bin"
GGUF, GGUF_FILE, MODELFILE = ".gguf", "model.gguf", "Modelfile"
INDEX = ".index.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
TEMPLATES = "additional_chat_templates"
RUN_FILES = RECORD, RECIPE = "workbench.json", "recipe.yaml"
MANIFEST = ".workbench-files.json"
GENERATION_CONFIG = "generation_config.json"
CARD, BASE_CARD = "README.md", "README.base.md"
ENTRY_POINTS = (SAFETENSORS, SAFETENSORS + INDEX, PICKLE, PICKLE + INDEX)
"""The files that weights are opened through, in the order in which transformers prefers them."""

_SHARDS = ("model-*-of-*.safetensors", "pytorch_model-*-of-*.bin")
MAIN_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model"),
    *("vocab.json", "vocab.txt", "spiece.model", "*.tiktoken"),
)
"""A folder with none of these has no tokenizer to load."""
_TOKENIZER_FILES = (
    *MAIN_TOKENIZER_FILES,
    *("special_tokens_map.json", "added_tokens.json", "tekken.json", "tokenizer.model.v*", "tiktoken.model"),
    *("merges.txt", "sentencepiece*.model", "spm.model", "spm_char.model", "source.spm", "target.spm", "bpe.codes"),
    *("dict.txt", "emoji.json", "byte_maps.json", "normalizer.json", "entity_vocab.json", "target_vocab.json"),
    *("vocab-src.json", "vocab-tgt.json", "word_shape.json", "word_pronunciation.json", "prophetnet.tokenizer"),
    *("chat_template.jinja", f"{TEMPLATES}/*.jinja"),
)
_PROCESSOR_FILES = (
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("audio_tokenizer_config.json", "chat_template.json"),
)
_OTHER_LOADER_FILES = (
    *(GENERATION_CONFIG, "custom_generate/generate.py", "custom_generate/requirements.txt", "spk_dict.pt"),
    *("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"),
)
_LICENCE = re.compile(
    r"((?i:licen[cs]e|notice|copying)|([\w -]+[-_ ])?(LICEN[CS]E|NOTICE|USE_POLICY)S?([-_ ][\w -]+(\.\d+)*)?)"
    r"(\.(txt|md|rst|pdf|TXT|MD|MIT|APACHE|Apache))?"
)


def is_shard_or_index(name: str) -> bool:
    """Return whether transformers, or we, could have written this file to hold or list weights."""
    return name in (*ENTRY_POINTS, GGUF_FILE) or any(fnmatchcase(name, pattern) for pattern in _SHARDS)


def is_gguf(name: str | os.PathLike[str]) -> bool:
    return os.fspath(name).lower().endswith(GGUF)


def gguf_parts(path: Path) -> list[Path]:
    """Return all the parts of the GGUF file that `path` is one of, in order."""
    if not (part := re.fullmatch(r"(.*-)\d{5}-of-(?!0+\.)(\d{5})(\.\w+)", path.name)):
        return [path]
    return [path.with_name(f"{part[1]}{n:05}-of-{part[2]}{part[3]}") for n in range(1, int(part[2]) + 1)]


def is_tokenizer_file(name: str) -> bool:
    """Return whether a tokenizer reads this file. Names here and below are relative to the checkpoint's folder."""
    return any(fnmatchcase(name, pattern) for pattern in _TOKENIZER_FILES)


def is_processor_file(name: str) -> bool:
    return name in _PROCESSOR_FILES


def is_licence(name: str) -> bool:
    return bool(_LICENCE.fullmatch(name))


def is_usual_side_file(name: str) -> bool:
    """Return whether loaders look for this file by its name alone, or it is a licence."""
    return is_tokenizer_file(name) or is_processor_file(name) or name in _OTHER_LOADER_FILES or is_licence(name)


Entries = Callable[[str], Collection[str]]
"""Lists a subfolder, or the top for "". The names of folders end with a slash, and hidden names are left out."""

_LONGEST_NAME = 256
_OF_A_TRAINING = (ADAPTER_CONFIG, *ADAPTER_WEIGHTS, "training_args.bin", "trainer_state.json", "optimizer.pt")
_NEVER_NAMED = (CONFIG, CARD, *_OF_A_TRAINING)
"""A model's code may mention these, but does not need the source's to load."""


def entries_of(folder: Path) -> Entries:
    def entries(inside: str) -> set[str]:
        paths = (path for path in (folder / inside).glob("[!.]*") if path.exists())
        return {path.name + "/" * path.is_dir() for path in paths}

    return cache(entries)


def entries_among(names: Collection[str]) -> Entries:
    """Return a listing made from the names of all the files of a repository."""

    def entries(inside: str) -> set[str]:
        below = (name.removeprefix(inside) for name in names if name.startswith(inside))
        return {"".join(name.partition("/")[:2]) for name in below if not name.startswith(".")}

    return cache(entries)


def loader_files(entries: Entries, path_of: Callable[[str], Path]) -> list[str]:
    """Return the names of the files that loaders read, and of the licence, but not the weights or config.json.

    These are the usual ones, the model's own code, and the files and folders that a config or that code names.
    `path_of` gives a file to read, and may download it.
    """
    search = _Search(entries, path_of)
    needed = set(search.usual(""))
    configs = {name: search.parsed(name, dict) for name in (CONFIG, *sorted(needed)) if name.endswith(CONFIG)}
    modules = [name for config in configs.values() for name in _modules_in(config)]
    code = search.code([*modules, *(name for name in needed if name.endswith(".py"))])
    nodes = [node for tree in code.values() for node in _nodes_in(tree)]
    strings = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    words = strings | {node.attr for node in nodes if isinstance(node, ast.Attribute)}

    named = strings | {value for name, config in configs.items() for value in _files_in(name, config, words)}
    named = {posixpath.normpath(name) for name in named if len(name) < _LONGEST_NAME}
    folders = {f"{name}/" for name in named if search.has(f"{name}/")}
    folders |= {f"{module.get('path')}/" for module in search.parsed("modules.json", list) if isinstance(module, dict)}
    if any("processor_class" in config for config in configs.values()):
        # A processor keeps each further tokenizer in a folder that has the attribute's name.
        folders |= {name for name in entries("") if name.endswith("_tokenizer/")}
    for folder in filter(search.has, folders):
        needed.update(search.usual(folder))
        needed.update(folder + name for name in entries(folder) if name == CONFIG or is_shard_or_index(name))
        needed.update(folder + name for name in entries(folder) if "." in name and name in named)
    files = (name for name in named if "." in name and not name.endswith((".py", "/")) and search.has(name))
    needed.update(name for name in files if name not in _NEVER_NAMED and not is_shard_or_index(name))
    return sorted(needed | code.keys())


class _Search:
    def __init__(self, entries: Entries, path_of: Callable[[str], Path]) -> None:
        self._entries, self._path_of = entries, path_of

    def has(self, name: str) -> bool:
        """Return whether the entry exists. Only listed names are followed, so none leads out of the folder."""
        folder, slash, last = name.removesuffix("/").rpartition("/")
        is_reached = not slash or self.has(folder + slash)
        return is_reached and last + "/" * name.endswith("/") in self._entries(folder + slash)

    def usual(self, folder: str) -> Iterator[str]:
        for inside in ("", f"{TEMPLATES}/", "custom_generate/"):
            if not inside or self.has(folder + inside):
                names = (inside + name for name in self._entries(folder + inside) if not name.endswith("/"))
                yield from (folder + name for name in names if is_usual_side_file(name))

    def parsed(self, name: str, kind: type) -> Any:
        """Return a JSON file's content, or an empty `kind` if it is absent or broken. Its loader will say why."""
        try:
            content = json.loads(self._path_of(name).read_bytes()) if self.has(name) else None
        except (ValueError, RecursionError):
            return kind()
        return content if isinstance(content, kind) else kind()

    def code(self, pending: list[str]) -> dict[str, ast.Module]:
        """Parse these modules and all that they import from the model's folder. They are never run."""
        modules: dict[str, ast.Module] = {}
        while pending:
            if (name := pending.pop()) in modules or not self.has(name):
                continue
            try:
                with warnings.catch_warnings(action="ignore"):
                    modules[name] = ast.parse(self._path_of(name).read_bytes())
            except (SyntaxError, ValueError, RecursionError):
                modules[name] = ast.Module([], [])
            pending += _imports_in(modules[name], name)
        return modules


def _modules_in(config: Any) -> Iterator[str]:
    """Yield the files of the classes that a config, or one inside it, names as 'module.Class'."""
    if not isinstance(config, dict):
        return
    auto_map, pipelines = config.get("auto_map"), config.get("custom_pipelines")
    references = list(auto_map.values()) if isinstance(auto_map, dict) else [auto_map]
    if isinstance(pipelines, dict):
        references += [pipeline.get("impl") for pipeline in pipelines.values() if isinstance(pipeline, dict)]
    for reference in (each for listed in references for each in _listed(listed)):
        yield f"{reference.rpartition('--')[2].rpartition('.')[0]}.py"
    for inner in config.values():
        yield from _modules_in(inner)


def _files_in(name: str, config: dict[str, Any], words: set[str]) -> Iterator[str]:
    """Yield the files that a config names. In config.json, only settings that the model's code reads count."""
    for key, value in config.items():
        if key in words if name == CONFIG else key.endswith(("_file", "_files", "_filename")):
            yield from _listed(value)


def _listed(value: Any) -> list[str]:
    return [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, str)]


def _imports_in(tree: ast.Module, name: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.level:
            module = posixpath.join(name, *[".."] * node.level, *(node.module or "").split("."))
            for path in (module, *(posixpath.join(module, alias.name) for alias in node.names)):
                yield f"{posixpath.normpath(path)}.py"
                yield posixpath.normpath(f"{path}/__init__.py")
    if package := posixpath.dirname(name):
        yield f"{package}/__init__.py"


def _nodes_in(tree: ast.Module) -> Iterator[ast.AST]:
    """Yield a module's nodes, without those that are reached only when the module is run as a script."""
    for statement in tree.body:
        if not (isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test)):
            yield from ast.walk(statement)


def is_repo_id(text: str) -> bool:
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w([\w.-]{0,94}\w)?", text, re.ASCII)) and not re.search(r"--|\.\.", text)


def hub_file(text: str) -> tuple[str, str] | None:
    """Return the repository and the file of a name such as 'owner/name/model.gguf'."""
    found = re.fullmatch(r"([^/]+/[^/]+)/((?:\w[\w.-]*/)*\w[\w.+-]*)", text, re.ASCII)
    return (found[1], found[2]) if found and is_gguf(text) and is_repo_id(found[1]) else None


def is_local(name: str) -> bool:
    """Return whether the name of a model is a path on some machine, and not an id on the Hub."""
    if is_gguf(name):
        return not hub_file(name) or os.path.exists(name)  # noqa: PTH110 (It never raises.)
    return not is_repo_id(name) or os.path.isdir(name)  # noqa: PTH112 (It never raises.)


def without_paths(value: Any) -> Any:
    """Return a config without the settings, at any depth, in which libraries note where they found their files."""
    if isinstance(value, dict):
        return {key: without_paths(each) for key, each in value.items() if not _is_noted_path(str(key), each)}
    return [without_paths(each) for each in value] if isinstance(value, list) else value


def _is_noted_path(key: str, value: Any) -> bool:
    if not isinstance(value, str) or not value:
        return False
    if key in ("_name_or_path", "name_or_path"):
        return is_local(value)
    return key.endswith(("_file", "_dir")) and bool(PureWindowsPath(value).anchor or value.startswith(("~", "..")))


def card_metadata(card: Path) -> dict[str, Any]:
    """Return a model card's front matter, which is empty if it is absent or cannot be read."""
    text = card.read_text(encoding="utf-8-sig", errors="replace") if card.is_file() else ""
    header = re.match(r"\s*---\n(.*?)\n---", text, re.DOTALL)
    try:
        metadata = yaml.safe_load(header[1]) if header else None
    except (yaml.YAMLError, ValueError, RecursionError):
        return {}
    return metadata if isinstance(metadata, dict) else {}


File = TypeVar("File", bound=bytes | Path)
Files = dict[str, bytes | Path]
"""The content of each file, or a path that has that content, by its name within a checkpoint's folder."""


def side_files(folder: Path | None) -> Files:
    """Return the files that go along with the weights: what loaders read, the licence, and those of a run."""
    if folder is None:
        return {}
    names = loader_files(entries_of(folder), folder.joinpath)
    names += [name for name in RUN_FILES if (folder / name).is_file()]
    # A README may be anyone's notes. One that states a licence was written to go with the model.
    names += [name for name in (CARD, BASE_CARD) if "license" in card_metadata(folder / name)]
    if RECORD in names and (folder / CARD).is_file():
        names.append(CARD)
    return {name: folder / name for name in sorted(names)}


def without_run(files: Mapping[str, File]) -> dict[str, File]:
    """Drop a run's record and card, which describe its own files, and put the base model's card back."""
    outdated = (*RUN_FILES, CARD) if RECORD in files else RUN_FILES
    return {
        CARD if name == BASE_CARD else name: files[name]
        for name in sorted(files, key=BASE_CARD.__eq__)
        if name not in outdated
    }


def left_out(folder: Path | None, carried: Files) -> list[str]:
    """Return the files and subfolders of a checkpoint's folder of which nothing is carried, but for hidden ones."""
    used = {CONFIG, MODELFILE, "__pycache__", *(name.partition("/")[0] for name in carried)}
    names = sorted(entries_of(folder)("")) if folder else []
    if ADAPTER_CONFIG in names and any(name in names for name in ADAPTER_WEIGHTS):  # They are in the weights.
        used.update((ADAPTER_CONFIG, *ADAPTER_WEIGHTS))
    return [name for name in names if name.rstrip("/") not in used and not (is_shard_or_index(name) or is_gguf(name))]


def content_of(file: bytes | Path) -> bytes:
    return file if isinstance(file, bytes) else file.read_bytes()


def without_local_paths(files: Files) -> Files:
    """Remove from the configs of a tokenizer or a processor the paths that it was once loaded from."""
    configs = {name: content_of(file) for name, file in files.items() if name.endswith(CONFIG)}
    return files | {name: _file_without_paths(content) for name, content in configs.items()}


def _file_without_paths(content: bytes) -> bytes:
    """A JSON file that holds no path stays as it is, byte for byte."""
    try:
        stripped = without_paths(config := json.loads(content))
    except (ValueError, RecursionError):
        return content
    return content if stripped == config else json_bytes(stripped)


def write_files(folder: Path, files: Files) -> None:
    """Copy contents only, so that links and read-only modes of a Hub cache do not reach the output."""
    for name, file in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(file, bytes):
            (folder / name).write_bytes(file)
        else:
            shutil.copyfile(file, folder / name)


def read_files(folder: Path) -> Files:
    """Read every file of a small folder into memory."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def write_config(folder: Path, config: Mapping[str, Any]) -> None:
    write_json(folder / CONFIG, without_paths(dict(config)))


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_bytes(json_bytes(dict(content)))


def json_bytes(content: object) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}. Check that it is there and is yours.") from None
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON ({error}). Repair it, or download it again.") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} does not hold a JSON object. Repair it, or download it again.")
    return content


def read_tokenizer(folder: Path, trust_remote_code: bool = False) -> Any:
    from transformers import AutoTokenizer

    # Where mistral-common is installed it would take over, and its tokenizers have no chat template.
    plain = {"mistral_format": False} if (folder / "tokenizer.json").exists() else {}
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code, local_files_only=True, **plain)


def tokenizer_from(files: Files) -> Any:
    with tempfile.TemporaryDirectory(prefix="workbench-tokenizer-") as folder:
        write_files(Path(folder), files)
        return read_tokenizer(Path(folder))


def tokenizer_fingerprint(files: Files) -> str | None:
    """Hash a tokenizer's vocabulary, rules, special tokens and templates. Returns None if none loads without code."""
    if not (own := {name: file for name, file in files.items() if is_tokenizer_file(name)}):
        return None
    try:
        tokenizer = tokenizer_from(own)
        rules = json.loads(tokenizer.backend_tokenizer.to_str())
    except Exception:  # Each tokenizer class fails in its own way.
        return None
    meaning = [rules | {"truncation": None, "padding": None}, tokenizer.special_tokens_map, tokenizer.chat_template]
    return hashlib.sha256(json.dumps(meaning, sort_keys=True, default=str).encode()).hexdigest()[:20]
