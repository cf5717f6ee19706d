"""A transformers tokenizer as GGUF's keys, and back.

llama.cpp does not read a tokenizer's rules. It knows SentencePiece, and byte-level BPE with rules that it has by name.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from workbench.errors import CheckpointError, ModelError
from workbench.storage.gguf.file import Metadata, read_gguf
from workbench.storage.side_files import GENERATION_CONFIG, json_bytes, read_json

_KEY, _TEMPLATE = "tokenizer.ggml.", "tokenizer.chat_template"
_SPACE = "\u2581"
_NO_MERGE = "\xff \xff"
"""llama.cpp insists on a merge. This one is of a byte that UTF-8 never has."""
_SPECIAL = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_STOPS = ("eos", "eot", "eom")
_BY_DIGITS = ("smollm", "refact", "starcoder")
_BY_PATTERN = ("qwen2", "qwen35", "gpt-4o", "dbrx", "llama-bpe", "tekken")
_WHOLE_WORDS_FIRST = ("llama-bpe", "llama3", "llama-v3", "tekken")
"""Under these names, a word that is a token is taken whole, whatever the merges would make of it."""


def _patterns() -> Mapping[str, str]:
    from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

    return dict(GGUF_PRE_TOKENIZER_SPLITS)


def _unknown(what: str) -> ModelError:
    return ModelError(
        f"llama.cpp would split text differently from this tokenizer, since it has no match for its {what}. "
        "Use a recipe for another runtime, such as w4a16 or mlx_4bit."
    )


def to_vocabulary(tokenizer: Any, size: int, stops: Sequence[int]) -> Metadata:
    """`size` is the height of the embedding, and `stops` are the ids that end an answer."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise _unknown("Python class")
    rules = json.loads(tokenizer.backend_tokenizer.to_str())
    if rules["model"]["type"] != "BPE":
        raise _unknown(f"{rules['model']['type']} model")
    is_byte_level = any(step["type"] == "ByteLevel" for step in _steps(rules["pre_tokenizer"]))
    if is_byte_level and (file := Path(tokenizer.name_or_path, "tokenizer.json")).is_absolute() and file.is_file():
        # transformers gives some classes a pre-tokenizer of its own. The model was trained with the one in the file.
        rules["pre_tokenizer"] = read_json(file).get("pre_tokenizer") or rules["pre_tokenizer"]
    steps = [*_steps(rules["normalizer"]), *_steps(rules["pre_tokenizer"])]
    tokens, types = _tokens(rules, size, is_byte_level)
    keys = {"tokens": tokens, "token_type": types}
    keys |= _byte_level(rules["model"], steps) if is_byte_level else _sentencepiece(rules["model"], steps, size)

    for ours, theirs in _SPECIAL.items():
        if (token := getattr(tokenizer, f"{ours}_token_id")) is not None and token < size:
            keys[f"{theirs}_token_id"] = token
    keys |= {f"{name}_token_id": token for name, token in zip(_STOPS, stops, strict=False)}
    keys |= {"eos_token_ids": list(stops)} if len(stops) > 1 else {}  # Ollama reads this one.
    plain, framed = (tokenizer.encode("a", add_special_tokens=adds) for adds in (False, True))
    keys |= {"add_bos_token": framed[:1] != plain[:1], "add_eos_token": framed[-1:] != plain[-1:]}
    keys |= {"bos_token_id": framed[0]} if keys["add_bos_token"] else {}
    return {_KEY + key: value for key, value in keys.items()} | _templates(tokenizer.chat_template)


def _steps(rule: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if rule and rule["type"] == "Sequence":
        for inner in rule.get("normalizers") or rule.get("pretokenizers") or ():
            yield from _steps(inner)
    elif rule and rule["type"] != "NFC":  # llama.cpp leaves that out, and typed text is in that form already.
        yield rule


def _tokens(rules: dict[str, Any], size: int, is_byte_level: bool) -> tuple[list[str], list[int]]:
    found = {index: (token, TokenType.NORMAL) for token, index in rules["model"]["vocab"].items()}
    if not is_byte_level:
        found |= {i: (token, TokenType.BYTE) for i, (token, _) in found.items() if re.fullmatch("<0x..>", token)}
    for added in rules["added_tokens"]:
        found[added["id"]] = added["content"], TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    if (unknown := rules["model"]["vocab"].get(rules["model"]["unk_token"])) is not None and not is_byte_level:
        found[unknown] = found[unknown][0], TokenType.UNKNOWN
    padded = [found.get(index, (f"[PAD{index}]", TokenType.UNUSED)) for index in range(size)]
    # llama.cpp looks for added tokens in the text as it is typed.
    tokens = [token.replace(_SPACE, " ") if kind == TokenType.USER_DEFINED else token for token, kind in padded]
    return tokens, [int(kind) for _, kind in padded]


def _byte_level(model: dict[str, Any], steps: list[dict[str, Any]]) -> dict[str, Any]:
    *before, last = steps
    names: list[str] = []
    if last["type"] == "ByteLevel" and not last["add_prefix_space"]:
        if last.get("use_regex", True) and before in ([], [{"type": "Digits", "individual_digits": True}]):
            names = ["smollm" if before else "gpt-2"]
        elif not last.get("use_regex", True) and len(before) == 1 and _isolates(split := before[0]):
            names = [name for name in _BY_PATTERN if _patterns()[name] == split["pattern"].get("Regex")]
    if not names:
        raise _unknown("pre-tokenizer")
    name = max(names, key=lambda name: (name in _WHOLE_WORDS_FIRST) == model["ignore_merges"])
    return {"model": "gpt2", "pre": name, "merges": [" ".join(pair) for pair in model["merges"]] or [_NO_MERGE]}


def _isolates(step: dict[str, Any]) -> bool:
    return step["type"] == "Split" and (step["behavior"], step["invert"]) in (("Isolated", False), ("Removed", True))


def _sentencepiece(model: dict[str, Any], steps: list[dict[str, Any]], size: int) -> dict[str, Any]:
    """llama.cpp joins first the pair that gives the token with the highest score, so scores can stand for merges."""
    kinds = {step["type"] for step in steps}
    splits = [step for step in steps if step["type"] == "Split" and step["pattern"] != {"String": " "}]
    if not model["byte_fallback"] or splits or not kinds <= {"Prepend", "Replace", "Metaspace", "Split"}:
        raise _unknown("pre-tokenizer")
    scores = [-float(len(model["merges"]))] * size
    for rank, pair in reversed(list(enumerate(model["merges"]))):
        if (token := model["vocab"]["".join(pair)]) < size:
            scores[token] = -float(rank)
    prepends = "Prepend" in kinds or any(step.get("prepend_scheme", "never") != "never" for step in steps)
    return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": prepends}


def _templates(template: str | Mapping[str, str] | None) -> Metadata:
    named = {"default": template} if isinstance(template, str) else dict(template or {})
    keys: Metadata = {_TEMPLATE: named.pop("default")} if "default" in named else {}
    keys |= {f"{_TEMPLATE}.{name}": text for name, text in named.items()}
    return keys | ({f"{_TEMPLATE}s": list(named)} if named else {})


def token_ids(metadata: Metadata) -> dict[str, Any]:
    """The settings of a config that name tokens."""
    stops = [metadata.get(f"{_KEY}{name}_token_id") for name in _STOPS] + metadata.get(f"{_KEY}eos_token_ids", [])
    stops = list(dict.fromkeys(token for token in stops if token is not None))
    ids = {f"{name}_token_id": metadata.get(f"{_KEY}{_SPECIAL[name]}_token_id") for name in ("bos", "pad")}
    return ids | {"eos_token_id": stops[0] if len(stops) == 1 else stops or None}


def tokenizer_files(path: Path) -> dict[str, bytes]:
    """The tokenizer inside a file, and its stop tokens, as the files that transformers reads."""
    return dict(_tokenizer_files(path, path.stat().st_ctime_ns))


@lru_cache(maxsize=2)
def _tokenizer_files(path: Path, changed_at: int) -> dict[str, bytes]:
    metadata, _ = read_gguf(path, (f"{_KEY}tokens", f"{_KEY}merges"))
    keys = {key.removeprefix(_KEY): value for key, value in metadata.items() if key.startswith(_KEY)}
    if "tokens" not in keys:
        return {}
    try:
        ids = {ours: keys.get(f"{theirs}_token_id") for ours, theirs in _SPECIAL.items()}
        named = {f"{ours}_token": keys["tokens"][token] for ours, token in ids.items() if token is not None}
        rules = _backend(keys, named.get("unk_token")).to_str()
    except Exception as error:  # The tokenizers package raises nothing narrower.
        raise CheckpointError(f"The tokenizer in {path} cannot be read ({error}). Use another file.") from None
    config = {"tokenizer_class": "PreTrainedTokenizerFast", **named, "chat_template": metadata.get(_TEMPLATE)}
    return {
        "tokenizer.json": rules.encode(),
        "tokenizer_config.json": json_bytes(config),
        GENERATION_CONFIG: json_bytes(token_ids(metadata)),
    }


def _backend(keys: dict[str, Any], unknown: str | None) -> Tokenizer:
    tokens, types = keys["tokens"], keys.get("token_type") or [TokenType.NORMAL] * len(keys["tokens"])
    vocabulary = {token: index for index, token in enumerate(tokens)}
    if keys["model"] == "gpt2":
        backend = _byte_level_backend(vocabulary, keys["merges"], keys.get("pre", "gpt-2"))
    elif keys["model"] == "llama":
        backend = _sentencepiece_backend(vocabulary, keys, unknown)
    else:
        raise ValueError(f"its kind, {keys['model']}, is unknown")
    added = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
    backend.add_tokens(
        [
            AddedToken(token, normalized=False, special=kind != TokenType.USER_DEFINED)
            for token, kind in zip(tokens, types, strict=True)
            if kind in added
        ]
    )
    adds_bos = keys.get("add_bos_token", keys["model"] == "llama" or keys.get("pre") in _WHOLE_WORDS_FIRST)
    ends = {"bos": adds_bos, "eos": keys.get("add_eos_token")}
    framing = [(name, keys[f"{name}_token_id"]) for name, is_added in ends.items() if is_added]
    single = ["bos"] * bool(ends["bos"]) + ["$A"] + ["eos"] * bool(ends["eos"])
    special = [{"id": name, "ids": [token], "tokens": [tokens[token]]} for name, token in framing]
    backend.post_processor = processors.TemplateProcessing(single=single, special_tokens=special)
    return backend


def _byte_level_backend(vocabulary: dict[str, int], merges: list[str], name: str) -> Tokenizer:
    pairs = [(left, right) for left, _, right in (merge.partition(" ") for merge in merges if merge != _NO_MERGE)]
    backend = Tokenizer(models.BPE(vocabulary, pairs, ignore_merges=name in _WHOLE_WORDS_FIRST))
    if pattern := _patterns().get(name):
        first = [pre_tokenizers.Split(Regex(pattern), "isolated")]
    elif name in ("gpt-2", *_BY_DIGITS):
        first = [pre_tokenizers.Digits(individual_digits=True)] if name in _BY_DIGITS else []
    else:
        raise ValueError(f"its pre-tokenizer, {name}, is unknown")
    backend.pre_tokenizer = pre_tokenizers.Sequence([*first, pre_tokenizers.ByteLevel(False, use_regex=not pattern)])
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece_backend(vocabulary: dict[str, int], keys: dict[str, Any], unknown: str | None) -> Tokenizer:
    from transformers.tokenization_utils_base import generate_merges

    merges = generate_merges(vocabulary, dict(zip(keys["tokens"], keys["scores"], strict=True)))
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    prepends = keys.get("add_space_prefix", True)
    backend.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend(_SPACE)] * prepends, normalizers.Replace(" ", _SPACE)]
    )
    joining = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*joining, *[decoders.Strip(" ", left=1)] * prepends])
    return backend
