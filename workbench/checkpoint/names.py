"""Which files belong to a checkpoint, by their names."""

import re
from fnmatch import fnmatchcase

CONFIG = "config.json"
SAFETENSORS = "model.safetensors"
PICKLE = "pytorch_model.bin"
INDEX = ".index.json"
TEMPLATES = "additional_chat_templates"
RUN_FILES = RECORD, RECIPE = "workbench.json", "recipe.yaml"
MANIFEST = ".workbench-files.json"
GENERATION_CONFIG = "generation_config.json"
CARD, BASE_CARD = "README.md", "README.base.md"
ENTRY_POINTS = (SAFETENSORS, SAFETENSORS + INDEX, PICKLE, PICKLE + INDEX)
"""The files that weights are opened through, in the order in which transformers prefers them."""

_SHARDS = ("model-*-of-*.safetensors", "pytorch_model-*-of-*.bin")
_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("tokenizer.model", "tokenizer.model.v*", "tiktoken.model", "*.tiktoken", "vocab.json", "vocab.txt", "merges.txt"),
    *("spiece.model", "sentencepiece*.model", "spm.model", "spm_char.model", "source.spm", "target.spm", "bpe.codes"),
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
    """Whether transformers, or we, could have written this file to hold or list weights."""
    return name in ENTRY_POINTS or any(fnmatchcase(name, pattern) for pattern in _SHARDS)


def is_tokenizer_file(name: str) -> bool:
    """Names here and below are relative to the checkpoint's folder."""
    return any(fnmatchcase(name, pattern) for pattern in _TOKENIZER_FILES)


def is_processor_file(name: str) -> bool:
    return name in _PROCESSOR_FILES


def is_licence(name: str) -> bool:
    return bool(_LICENCE.fullmatch(name))


def is_usual_side_file(name: str) -> bool:
    """Whether loaders look for this file by its name alone, or it is a licence."""
    return is_tokenizer_file(name) or is_processor_file(name) or name in _OTHER_LOADER_FILES or is_licence(name)
