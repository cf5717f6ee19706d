"""Tiny random-weight models that see, hear, embed, score or label, with their processors, and rows for them."""

import json

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import processors
from transformers import AutoConfig

from tests.tiny import SIZES
from tests.tokenizer import tiny_tokenizer
from workbench.models.processor import without_video

WORDS = "the mill opens at five and a café closes when rain falls on old roofs near green hills".split()  # noqa: SIM905
BERT = {key: SIZES[key] for key in ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")}
BERT |= {"num_attention_heads": 4, "max_position_embeddings": 64, "initializer_range": 0.15, "pad_token_id": 0}
_TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
_TOWER |= {"image_size": 32, "patch_size": 8}
_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|{{ message.role }}|>"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def sentences(count, seed=0, words=(4, 9)):
    generator = np.random.default_rng(seed)
    return [" ".join(generator.choice(WORDS, generator.integers(*words))) for _ in range(count)]


def pictures(count, seed=0):
    """Coarse patches of colour, in two sizes."""
    patches = np.random.default_rng(seed).integers(0, 256, (count, 4, 4, 3), dtype=np.uint8)
    return [Image.fromarray(each).resize((32 + 16 * (index % 2), 32), 0) for index, each in enumerate(patches)]


def picture_rows(count, seed=0):
    texts = zip(sentences(count, seed, (2, 4)), sentences(count, seed + 1), strict=True)
    return [{"image": x, "question": q, "answer": a} for x, (q, a) in zip(pictures(count, seed), texts, strict=True)]


def sound(seed, rate=16000, seconds=0.5):
    """Three tones, which are the same at any sampling rate."""
    pitches = np.random.default_rng(seed).uniform(200, 3000, (3, 1))
    return np.sin(2 * np.pi * pitches * np.arange(int(rate * seconds)) / rate).mean(0).astype(np.float32)


def sound_rows(count, seed=0):
    texts = enumerate(sentences(count, seed))
    return [{"audio": {"array": sound(1000 * seed + n), "sampling_rate": 16000}, "text": text} for n, text in texts]


def _saved(folder, auto, config, *beside):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = getattr(transformers, auto).from_config(config)
        for name, parameter in model.named_parameters():
            # Some towers begin with zeros or next to none, and then no image would matter.
            if parameter.dim() == 1 or (parameter.dim() == 2 and parameter.std() < 0.05 and "positions" not in name):
                parameter.data += 0.1 * torch.randn_like(parameter)
    for each in (model, *beside):
        each.save_pretrained(folder)
    return folder


def _tokenizer_with(**tokens):
    """Their ids follow the usual 262, in order."""
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": list(tokens.values())})
    tokenizer._set_model_specific_special_tokens(tokens)
    return tokenizer


def vision_processor(family):
    if family == "llava":
        images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
        settings = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
        tokenizer, template = _tokenizer_with(image_token="<image>"), _TEMPLATE.replace("IMAGE", "<image>")
        return transformers.LlavaProcessor(images, tokenizer, chat_template=template, **settings)
    if family == "gemma3":
        images = transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
        tokenizer = _tokenizer_with(image_token="<soft>", boi_token="<boi>", eoi_token="<eoi>")
        return transformers.Gemma3Processor(images, tokenizer, _TEMPLATE.replace("IMAGE", "<boi>"), image_seq_length=4)
    images = transformers.Qwen2VLImageProcessorPil(patch_size=8, min_pixels=256, max_pixels=4096)
    names = ("image", "video", "vision_start", "vision_end")
    tokenizer = _tokenizer_with(**{f"{name}_token": f"<{name}>" for name in names})
    template = _TEMPLATE.replace("IMAGE", "<vision_start><image><vision_end>")
    return without_video(transformers.Qwen3VLProcessor)(images, tokenizer, chat_template=template)


def vision_model(folder, family):
    text = SIZES | {"num_hidden_layers": 3}
    if family == "llava":
        settings = {"vision_config": _TOWER | {"model_type": "clip_vision_model"}, "image_token_index": 262}
    elif family == "gemma3":
        text |= {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
        settings = {"vision_config": _TOWER | {"vision_use_head": False}, "mm_tokens_per_image": 4}
        settings |= {"image_token_index": 262, "boi_token_index": 263, "eoi_token_index": 264}
    else:
        text["rope_parameters"] = {"rope_type": "default", "mrope_section": [3, 3, 2]}
        tower = {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
        tower |= {"patch_size": 8, "num_position_embeddings": 16}
        if family == "qwen3_5":
            text |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"], "head_dim": 32}
            text |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2}
            text |= {"linear_num_value_heads": 4}
            text["rope_parameters"]["partial_rotary_factor"] = 0.5
        else:
            tower["deepstack_visual_indexes"] = [0, 1]
        settings = {"vision_config": tower, "image_token_id": 262, "video_token_id": 263}
        settings |= {"vision_start_token_id": 264, "vision_end_token_id": 265}
    config = AutoConfig.for_model(family, text_config=text, **settings)
    return _saved(folder, "AutoModelForImageTextToText", config, vision_processor(family))


def whisper(folder):
    """It hears one second."""
    sizes = {"d_model": 64, "vocab_size": 272, "num_mel_bins": 16, "max_source_positions": 50, "init_std": 0.08}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 2, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 128}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = AutoConfig.for_model("whisper", max_target_positions=96, begin_suppress_tokens=None, **sizes, **tokens)
    features = transformers.WhisperFeatureExtractor(feature_size=16, chunk_length=1)
    return _saved(folder, "AutoModelForSpeechSeq2Seq", config, features, tiny_tokenizer())


def framing_tokenizer():
    """Like BERT's, it puts a token on each side of a text, and tells the two texts of a pair apart."""
    tokenizer, special = tiny_tokenizer(), [("<s>", 1), ("</s>", 2)]
    frames = {"single": "<s> $A </s>", "pair": "<s> $A </s> $B:1 </s>:1"}
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(**frames, special_tokens=special)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer,
        model_input_names=["input_ids", "token_type_ids", "attention_mask"],
        pad_token="<pad>",
        eos_token="</s>",
        mask_token="<|system|>",
    )


def text_model(folder, family, auto, **settings):
    sizes = {"bert": BERT, "roberta": BERT | {"type_vocab_size": 2}, "qwen3": SIZES}.get(family)
    if family == "t5":
        sizes = {"vocab_size": 272, "d_model": 64, "d_ff": 128, "d_kv": 16, "num_layers": 2, "num_heads": 4}
        sizes |= {"decoder_start_token_id": 0, "eos_token_id": 2}
    if family == "bart":
        sizes = {"vocab_size": 272, "d_model": 64, "max_position_embeddings": 128, "init_std": 0.08, "pad_token_id": 0}
        for side in ("encoder", "decoder"):
            sizes |= {f"{side}_layers": 2, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 128}
    tokenizer = framing_tokenizer()
    if family not in ("bert", "roberta"):
        tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = ["input_ids", "attention_mask"]
    return _saved(folder, auto, AutoConfig.for_model(family, **sizes | settings), tokenizer)


def embedder(folder, family="bert", pooling="mean_tokens", projected=False):
    """With the files that sentence-transformers has long written. Qwen3's own also name a class that they are not."""
    text_model(folder, family, "AutoModel")
    modules = {"": "Transformer", "1_Pooling": "Pooling"} | ({"2_Dense": "Dense"} if projected else {})
    files = {
        "modules.json": [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (path, kind) in enumerate(modules.items())
        ],
        "sentence_bert_config.json": {"max_seq_length": 32},
        "1_Pooling/config.json": {"word_embedding_dimension": 64, "pooling_mode_mean_tokens": False}
        | {f"pooling_mode_{pooling}": True},
    }
    if family == "qwen3":
        files["config.json"] = json.loads((folder / "config.json").read_text()) | {
            "architectures": ["Qwen3ForCausalLM"]
        }
        files["config_sentence_transformers.json"] = {"prompts": {"query": "Ask: "}, "default_prompt_name": "query"}
    if projected:
        tanh = "torch.nn.modules.activation.Tanh"
        files["2_Dense/config.json"] = {
            "in_features": 64,
            "out_features": 8,
            "bias": False,
            "activation_function": tanh,
        }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    if projected:
        weight = torch.randn(8, 64, generator=torch.Generator().manual_seed(0)) / 8
        torch.save({"linear.weight": weight}, folder / "2_Dense" / "pytorch_model.bin")
    return folder
