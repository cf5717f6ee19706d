"""Which files belong to a checkpoint, by their names."""

from fnmatch import fnmatchcase

CONFIG = "config.json"
SAFETENSORS = "model.safetensors"
PICKLE = "pytorch_model.bin"
INDEX = ".index.json"
TEMPLATES = "additional_chat_templates"
RUN_FILES = RECORD, RECIPE = "workbench.json", "recipe.yaml"
CARD, BASE_CARD = "README.md", "README.base.md"
ENTRY_POINTS = (SAFETENSORS, SAFETENSORS + INDEX, PICKLE, PICKLE + INDEX)
"""The files that weights are opened through, in the order in which transformers prefers them."""

_SHARDS = ("model-*-of-*.safetensors", "pytorch_model-*-of-*.bin")
_ANY_WEIGHTS = tuple(
    f".{suffix}"
    for suffix in (
        *("safetensors", "bin", "pt", "pth", "ckpt", "index.json", "gguf", "llamafile", "h5", "keras", "msgpack"),
        *("onnx", "onnx_data", "ot", "tflite", "mlmodel", "nemo", "npz", "pkl"),
    )
)
_WORK = (".ipynb", ".log")
"""No part of a model, and apt to hold tokens."""
_USUAL_SIDE_FILES = (
    *("generation_config.json", "*processor_config.json", "chat_template.*", "special_tokens_map.json"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model*", "added_tokens.json", "tekken.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "spiece.model", "sentencepiece*.model", "*.tiktoken"),
    *("modeling_*.py", "configuration_*.py", "tokenization_*.py", "*processing_*.py"),
    *(CARD, BASE_CARD, "LICENSE*", "NOTICE*", "USE_POLICY.md", ".gitattributes", f"{TEMPLATES}/*.jinja"),
)


def is_shard_or_index(name: str) -> bool:
    """Whether transformers, or we, could have written this file to hold or list weights."""
    return name in ENTRY_POINTS or any(fnmatchcase(name, pattern) for pattern in _SHARDS)


def is_side_file(name: str) -> bool:
    """Whether a source's file, named relative to its folder, goes along with the weights."""
    name = name.removeprefix(f"{TEMPLATES}/")
    return not ("/" in name or name == CONFIG or name.startswith(".") or name.endswith((*_ANY_WEIGHTS, *_WORK)))


def is_usual_side_file(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in _USUAL_SIDE_FILES)
