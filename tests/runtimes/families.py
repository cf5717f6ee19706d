"""A small model of each family that GGUF and MLX are written for, with a tokenizer of that family's kind."""

import json
from functools import cache
from importlib.resources import files

import torch
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

from tests.tiny import SIZES, tiny_model

AWKWARD = (
    "It's 1234567  o'clock,\tand I'LL say:   naïve café — 你好, мир! 🙂👍🏽\n\n\n  def f(x_1):\r\n"
    "    return x**2 # 3.14\nनमस्ते   42 <b>&amp;</b> the weather was   fine ... wasn't it?  "
)
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|{{ message.role }}|>{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
_SPECIAL = ["<unk>", "<s>", "</s>", "<|system|>", "<|user|>", "<|assistant|>", "<|end|>"]
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?%s+|\p{N}%s| ?[^\s%s\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_PATTERNS = {
    "llama3": _WORDS % (r"\p{L}", "{1,3}", r"\p{L}"),
    "qwen2": _WORDS % (r"\p{L}", "", r"\p{L}"),
    "qwen3_5": _WORDS % (r"[\p{L}\p{M}]", "", r"\p{L}\p{M}"),
}
VOCABULARY = 704
_TRAINED = 690
"""So the embedding has rows for which there is no token."""


@cache
def tokenizer(kind):
    """Trained on texts that have the awkward one among them, so that how it is split decides its tokens."""
    lines = files("workbench.data").joinpath("builtin/heldout.jsonl").read_text(encoding="utf-8").splitlines()
    texts = [*lines[:4], *[AWKWARD] * 20]
    backend = (
        _sentencepiece(texts, prefix=kind == "llama2") if kind in ("llama2", "gemma") else _byte_level(texts, kind)
    )
    backend.add_special_tokens(_SPECIAL)
    backend.add_tokens([AddedToken("<b>", normalized=False)])
    if kind in ("llama2", "llama3", "gemma"):
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **special)


def _byte_level(texts, kind):
    backend = Tokenizer(models.BPE(ignore_merges=kind == "llama3"))
    first = {"gpt2": [], "smollm": [pre_tokenizers.Digits(individual_digits=True)]}.get(kind)
    first = [pre_tokenizers.Split(Regex(_PATTERNS[kind]), "isolated")] if first is None else first
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [*first, pre_tokenizers.ByteLevel(False, use_regex=kind not in _PATTERNS)]
    )
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=_TRAINED, special_tokens=_SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(texts, trainer)
    return backend


def _sentencepiece(texts, prefix):
    """As SentencePiece's models are converted: every pair that makes a token is a merge."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    bytes_ = [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.BpeTrainer(
        vocab_size=_TRAINED, special_tokens=_SPECIAL + bytes_, limit_alphabet=60, show_progress=False
    )
    trained.train_from_iterator(texts, trainer)
    vocabulary = json.loads(trained.to_str())["model"]["vocab"]
    pairs = (
        (token[:cut], token[cut:]) for token in sorted(vocabulary, key=vocabulary.get) for cut in range(1, len(token))
    )
    merges = [pair for pair in pairs if set(pair) <= vocabulary.keys()]
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    backend.normalizer = normalizers.Sequence([*[normalizers.Prepend("▁")] * prefix, normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return backend


WIDE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 256,
    "head_dim": 64,
    "initializer_range": 0.06,
}
"""The K-quants need widths that 256 divides."""
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
_SHARED = {"shared_expert_intermediate_size": 256}
_GEMMA = {"sliding_window": 16, "query_pre_attn_scalar": 64, "layer_types": ["sliding_attention", "full_attention"]}
_QWEN3_5 = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e5,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
    },
}
_STRETCHED = {"rope_theta": 5e4, "factor": 4.0, "original_max_position_embeddings": 128}
_LLAMA3 = _STRETCHED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_FACTORS = [1 + index / 8 for index in range(24)]
_LONGROPE = {
    "rope_type": "longrope",
    "short_factor": _FACTORS,
    "long_factor": _FACTORS[::-1],
    "partial_rotary_factor": 0.75,
}
_GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e5},
    "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
}
_GRANITE = {"attention_multiplier": 0.1, "embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logits_scaling": 2.0}

MODELS = {
    "llama2": ("llama", "llama2", {"tie_word_embeddings": False, "attention_bias": True, "mlp_bias": True}),
    "llama3": ("llama", "llama3", {"rope_parameters": _LLAMA3}),
    "smollm3": ("smollm3", "smollm", {"num_hidden_layers": 4}),
    "mistral": ("mistral", "llama2", {"head_dim": 128, "sliding_window": None}),
    "mixtral": ("mixtral", "llama2", {"num_local_experts": 8}),
    "qwen2": ("qwen2", "qwen2", {"rope_parameters": _STRETCHED | {"rope_type": "yarn"}}),
    "qwen2_moe": ("qwen2_moe", "qwen2", _EXPERTS | _SHARED),
    "qwen3": ("qwen3", "qwen2", {"tie_word_embeddings": True, "num_key_value_heads": 1}),
    "qwen3_moe": ("qwen3_moe", "qwen2", _EXPERTS | {"norm_topk_prob": True, "num_experts": 12}),
    "qwen3_5": ("qwen3_5_text", "qwen3_5", _QWEN3_5),
    "qwen3_5_moe": ("qwen3_5_moe_text", "qwen3_5", _QWEN3_5 | _EXPERTS | _SHARED),
    "gemma2": (
        "gemma2",
        "gemma",
        _GEMMA | {"attn_logit_softcapping": 5.0, "final_logit_softcapping": 3.0, "sliding_window": 256},
    ),
    "gemma3": ("gemma3_text", "gemma", _GEMMA | {"rope_parameters": _GEMMA3_ROPE}),
    "phi3": (
        "phi3",
        "llama2",
        {"head_dim": None, "rope_parameters": _LONGROPE, "original_max_position_embeddings": 256},
    ),
    "granite": ("granite", "smollm", _GRANITE | {"head_dim": None}),
    "gpt2": ("gpt2", "gpt2", {"head_dim": None}),
}
_TOWERS = {
    "qwen3_5": {"depth": 1, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 256},
    "gemma3": {
        "num_hidden_layers": 1,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_attention_heads": 2,
        "image_size": 32,
    },
}


def checkpoint(folder, name, dtype=torch.float32, **changes):
    family, kind, config = MODELS[name]
    model = tiny_model(family, dtype, **json.loads(json.dumps(WIDE | config | changes)))
    model.generation_config.eos_token_id = [2, 6]
    model.save_pretrained(folder)
    tokenizer(kind).save_pretrained(folder)
    return folder


def with_tower(folder, name):
    _, kind, text = MODELS[name]
    config = AutoConfig.for_model(
        name, text_config=SIZES | WIDE | text, vision_config=_TOWERS[name], mm_tokens_per_image=4
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tokenizer(kind).save_pretrained(folder)
    return folder


def rounded(scheme, **settings):
    """A recipe that needs no data."""
    return {"QuantizationModifier": {"scheme": scheme, **settings}}
