"""A model's tensors as GGUF names, orders and holds them, and a GGUF file opened as a checkpoint."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from workbench.errors import CheckpointError, ModelError
from workbench.storage.families import EMBEDDING, FAMILIES, HEAD, TITLES, Family
from workbench.storage.gguf.file import ARCHITECTURE, FLOATS, Entry, Metadata, read_gguf
from workbench.storage.gguf.settings import FACTORS, head_width, model_type_of, to_config
from workbench.storage.gguf.vocabulary import token_ids
from workbench.storage.lazy import LazyTensor, Tensors, changed, with_rows_in

QUANT_METHOD = "gguf"
DTYPE_KEY = "workbench.dtype"
"""The dtype of the model that the file was made from, in which it is then decoded and run."""
_IN_FLOAT32 = ("ffn_gate_inp", "ffn_gate_inp_shexp", "position_embd", "ssm_conv1d")


def kind_of(gguf_name: str) -> str:
    """Such as "attn_q"."""
    return gguf_name.split(".")[2 if gguf_name.startswith("blk.") else 0]


def may_be_quantized(gguf_name: str) -> bool:
    """Of the name of a matrix."""
    return kind_of(gguf_name) not in _IN_FLOAT32


def column_order(gguf_name: str, config: Any) -> torch.Tensor | None:
    """The model's input for each of the file's columns, if they are in another order."""
    return _value_order(config, config.linear_value_head_dim) if kind_of(gguf_name) == "ssm_out" else None


def _row_order(gguf_name: str, family: Family, config: Any, rows: int) -> torch.Tensor | None:
    kind = kind_of(gguf_name)
    if family.pairs_rotated and kind in ("attn_q", "attn_k"):
        return torch.arange(rows, device="cpu").view(-1, 2, head_width(config) // 2).mT.flatten()
    if "ssm.state_size" not in family.settings:
        return None
    if kind in ("ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"):
        return _value_order(config, 1)
    if kind in ("attn_qkv", "attn_gate", "ssm_conv1d"):  # The values come last in these.
        values = _value_order(config, config.linear_value_head_dim)
        return torch.cat([torch.arange(rows - len(values), device="cpu"), values + rows - len(values)])
    return None


def _value_order(config: Any, width: int) -> torch.Tensor:
    """transformers keeps the value heads of one key head together, and llama.cpp deals them out."""
    channels = torch.arange(config.linear_num_value_heads * width, device="cpu")
    return channels.view(config.linear_num_key_heads, -1, width).transpose(0, 1).flatten()


Change = Callable[[torch.Tensor], torch.Tensor]


def _changes(gguf_name: str, family: Family) -> tuple[Change, Change] | None:
    """What is done to a small tensor on its way into the file, and on its way back."""
    kind = kind_of(gguf_name)
    if family.norms_from_zero and kind.endswith("norm") and kind != "ssm_norm":
        return (lambda x: x + 1), (lambda x: x - 1)
    changes: dict[str, tuple[Change, Change]] = {
        "ssm_a": (lambda x: -x.exp(), lambda x: (-x).log()),
        "ssm_conv1d": (lambda x: x.flatten(1), lambda x: x.reshape(len(x), 1, -1)),
        "ffn_gate_inp_shexp": (lambda x: x.flatten(), lambda x: x.reshape(1, -1)),
    }
    return changes.get(kind)


def to_entries(tensors: Tensors, types: Mapping[str, str], family: Family, config: Any) -> dict[str, Entry]:
    """The file's tensors. Those that `types` names are blocks of bytes, with their columns in the file's order."""
    entries: dict[str, Entry] = {}
    for name, tensor in sorted(tensors.items(), key=lambda item: _in_natural_order(item[0])):
        gguf_name = family.gguf_name(name)
        if gguf_name is None:
            raise ModelError(f"GGUF has no place for {name} in a {family.title} model. Use a recipe such as w4a16.")
        kind = types.get(name)
        if kind is None:
            kind, tensor = _as_floats(gguf_name, tensor, family, config)
        if (order := _row_order(gguf_name, family, config, tensor.height)) is not None:
            tensor = with_rows_in(tensor, order)
        entry = entries.setdefault(gguf_name, Entry(kind, [], is_stack=kind_of(gguf_name).endswith("_exps")))
        entries[gguf_name] = replace(entry, parts=[*entry.parts, tensor])
    return entries


def _in_natural_order(name: str) -> list[str]:
    return [part.zfill(9) if part.isdecimal() else part for part in name.split(".")]


def _as_floats(gguf_name: str, tensor: LazyTensor, family: Family, config: Any) -> tuple[str, LazyTensor]:
    if len(tensor.shape) != 2 or not may_be_quantized(gguf_name):
        change, _ = _changes(gguf_name, family) or (lambda x: x, None)
        return "F32", changed(tensor, lambda values: change(values.float()))
    kind, order = "BF16" if tensor.dtype == torch.bfloat16 else "F16", column_order(gguf_name, config)

    def rows(start: int, stop: int) -> torch.Tensor:
        return tensor.rows(start, stop)[:, slice(None) if order is None else order].to(FLOATS[kind])

    return kind, LazyTensor(tensor.shape, FLOATS[kind], rows)


def open_gguf(path: Path) -> tuple[dict[str, Any], Tensors]:
    """The config and the tensors of the transformers model that a file holds. `formats.gguf` decodes the blocks."""
    metadata, entries = read_gguf(path)
    architecture = str(metadata.get(ARCHITECTURE))
    prefix = f"{architecture}."
    keys = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    if (model_type := model_type_of(architecture, keys)) is None:
        raise CheckpointError(f"{path} holds a {architecture} model. Workbench reads GGUF files of {TITLES}.")
    try:
        factors = {name: entries.pop(name).parts[0].read().float() for name in FACTORS if name in entries}
        if keys["block_count"] > len(entries):
            raise ValueError("it has more blocks than tensors")
        config = to_config(model_type, keys, factors) | token_ids(metadata) | _shown_by(entries, metadata, model_type)
        tensors, section = _from_entries(entries, FAMILIES[model_type], config, path)
    except KeyError as error:
        raise CheckpointError(f"{path} lacks {error}, so it holds no whole model. Download it again.") from None
    except (ValueError, TypeError, ArithmeticError, RuntimeError, AttributeError) as error:
        raise CheckpointError(f"The settings in {path} do not fit together ({error}). Download it again.") from None
    return config | {"quantization_config": section}, tensors


def _shown_by(entries: Mapping[str, Entry], metadata: Metadata, model_type: str) -> dict[str, Any]:
    """The settings that only the tensors show."""
    (commonest, _), *_ = Counter(entry.type for entry in entries.values() if len(entry.shape) > 1).most_common()
    # GPT-2's logits are too large for bfloat16 to tell apart.
    dtype = torch.float32 if model_type == "gpt2" else FLOATS.get(commonest, torch.bfloat16)
    settings = {
        "vocab_size": entries[f"{EMBEDDING}.weight"].shape[0],
        "tie_word_embeddings": f"{HEAD}.weight" not in entries,
        "dtype": metadata.get(DTYPE_KEY, str(dtype).removeprefix("torch.")),
    }
    biases = {"attention_bias": "blk.0.attn_output.bias", "mlp_bias": "blk.0.ffn_up.bias"}
    return settings | {setting: True for setting, name in biases.items() if name in entries and model_type != "gpt2"}


def _from_entries(
    entries: Mapping[str, Entry], family: Family, config: dict[str, Any], path: Path
) -> tuple[Tensors, dict[str, Any]]:
    settings, blocks = SimpleNamespace(**config), config.get("num_hidden_layers") or config["n_layer"]
    tensors: Tensors = {}
    section: dict[str, Any] = {"quant_method": QUANT_METHOD, "types": {}, "column_orders": {}}
    for gguf_name, entry in entries.items():
        if gguf_name.startswith("blk.") and int(gguf_name.split(".")[1]) >= blocks:
            continue  # It serves multi-token prediction, which transformers does not load.
        if (pattern := family.own_name(gguf_name)) is None:
            raise CheckpointError(f"{path} has {gguf_name}, for which a {family.title} model has no place.")
        for index, tensor in enumerate(entry.parts):
            name = pattern.replace("*", str(index))
            if (order := _row_order(gguf_name, family, settings, tensor.height)) is not None:
                tensor = with_rows_in(tensor, order.argsort())
            if changes := _changes(gguf_name, family):
                tensor = changed(tensor, changes[1])
            if (order := column_order(gguf_name, settings)) is not None:
                section["column_orders"][name] = order.tolist()
            if entry.type not in FLOATS:
                section["types"][name] = entry.type
            tensors[name] = tensor
    return tensors, section
