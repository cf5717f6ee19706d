"""Writing a model as a GGUF file, and decoding the blocks of anyone's."""

import re
from collections import Counter
from pathlib import Path

import gguf
import numpy as np
import torch

from workbench.errors import CheckpointError, ModelError, Notice
from workbench.formats.blocks import BlockFormat, BlockType, Origin, TextModel, stored_types
from workbench.formats.gguf.modelfile import modelfile, sampling
from workbench.formats.gguf.types import TYPES, GgufType
from workbench.formats.interface import Audit, Contents, ModelLayout
from workbench.formats.reshaping import transposed
from workbench.storage.families import FAMILIES
from workbench.storage.gguf.file import ARCHITECTURE, Entry, Metadata, file_bytes, write_gguf
from workbench.storage.gguf.model import DTYPE_KEY, QUANT_METHOD, column_order, to_entries
from workbench.storage.gguf.settings import to_keys
from workbench.storage.gguf.vocabulary import to_vocabulary
from workbench.storage.lazy import LazyTensor, Spec, Tensors, in_memory, in_steps
from workbench.storage.side_files import GGUF_FILE, MODELFILE
from workbench.storage.writer import Shard

MADE_BY = {"general.quantized_by": "Workbench"}
_SAMPLING = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}


class Gguf(BlockFormat):
    quant_methods = (QUANT_METHOD,)
    runtime, library, title = "llama.cpp", "gguf", "GGUF"
    usage = f"`llama-server -m {GGUF_FILE}`, or add it to Ollama with `ollama create NAME`"
    types = TYPES
    extra_files = (MODELFILE,)

    def decode(self, contents: Contents) -> Tensors:
        if "column_orders" not in contents.config["quantization_config"]:
            raise CheckpointError("config.json says that these weights are GGUF, but they are in no GGUF file.")
        family, types = FAMILIES[contents.config["model_type"]], stored_types(contents.config)
        orders, tensors = contents.config["quantization_config"]["column_orders"], {}
        for key, tensor in contents.tensors.items():
            if key in types or key in orders or (len(tensor.shape) == 2 and tensor.dtype.itemsize == 2):
                tensor = _decoded(key, tensor, types.get(key), orders.get(key), contents.dtype)
            tensors[key] = transposed(tensor) if family.is_transposed(key) else tensor
        return tensors

    def audit(self, contents: Contents, model: ModelLayout) -> Audit:
        return Audit(to_decode=[key.removesuffix(".weight") for key in stored_types(contents.config)])

    def fitted(self, wanted: BlockType, name: str, columns: int, origin: Origin) -> BlockType | None:
        assert isinstance(wanted, GgufType)
        gguf_name = origin.family.gguf_name(name)
        kind = TYPES[wanted.fallback] if wanted.fallback and columns % wanted.width else wanted
        if gguf_name is None or columns % kind.width:
            return None
        if (order := column_order(gguf_name, origin.config)) is None:
            return kind
        blocks = order.view(-1, kind.grid.width) // kind.grid.width
        return kind.with_grid(block_order=tuple(blocks[:, 0].tolist())) if (blocks == blocks[:, :1]).all() else None

    def scale_dtypes(self, dtype: torch.dtype) -> tuple[torch.dtype, ...]:
        return (torch.float16,)

    def layout(self, model: TextModel, max_shard_size: int) -> list[Shard]:
        metadata, entries = _contents(model)
        return [Shard(GGUF_FILE, file_bytes(metadata, entries), tuple(entries))]

    def write(self, model: TextModel, folder: Path, max_shard_size: int) -> list[Notice]:
        write_gguf(folder / GGUF_FILE, *_contents(model))
        (folder / MODELFILE).write_text(modelfile(model.origin), encoding="utf-8")
        return []


def _contents(model: TextModel) -> tuple[Metadata, dict[str, Entry]]:
    origin, types = model.origin, {f"{name}.weight": kind.name for name, kind in model.types.items()}
    metadata, factors = origin.once(_description)
    entries = to_entries(model.tensors, types, origin.family, origin.config)
    by_size: Counter[str] = Counter()
    for entry in entries.values():
        by_size[entry.type] += entry.nbytes * (entry.type != "F32")
    # The file's type is only a label, and there is none for a plain K-quant.
    label = model.label or re.sub("(?<=Q[345]_K)$", "_M", by_size.most_common(1)[0][0])
    return metadata | {"general.file_type": int(gguf.LlamaFileType[f"MOSTLY_{label}"])}, factors | entries


def _description(origin: Origin) -> tuple[Metadata, dict[str, Entry]]:
    if origin.tokenizer is None:
        raise ModelError(f"A GGUF file holds its tokenizer, and {origin.name} has none. Pass one as tokenizer=.")
    architecture = origin.family.architecture
    keys, factors = to_keys(origin.config, origin.family)
    metadata = {
        ARCHITECTURE: architecture,
        "general.type": "model",
        "general.name": _name(origin),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
        **MADE_BY,
        DTYPE_KEY: str(origin.dtype).removeprefix("torch."),
        **{
            f"general.sampling.{_SAMPLING.get(name, name)}": int(value) if name == "top_k" else float(value)
            for name, value in sampling(origin.generation).items()
        },
        **{f"{architecture}.{key}": value for key, value in keys.items()},
        **to_vocabulary(origin.tokenizer, origin.config.vocab_size, origin.stops),
    }
    return metadata, {name: Entry("F32", [in_memory(values)]) for name, values in factors.items()}


def _name(origin: Origin) -> str:
    """llama.cpp drops the spaces after special tokens if the name has "phi3" in it, so the name must tell the truth."""
    strips = any(token.rstrip for token in origin.tokenizer.added_tokens_decoder.values())
    if strips and {"</s>", "<unk>", "<s>", "<|endoftext|>"} <= origin.tokenizer.get_vocab().keys():
        return origin.name if re.search("(?i)phi-?3", origin.name) else f"{origin.name} (phi3)"
    return re.sub("(?i)(phi)-?3", r"\1 3", origin.name)


def _decoded(key: str, stored: LazyTensor, kind: str | None, order: list[int] | None, dtype: torch.dtype) -> LazyTensor:
    block_type = gguf.GGMLQuantizationType[kind] if kind else None
    shape = stored.shape if block_type is None else gguf.quant_shape_from_byte_shape(stored.shape, block_type)
    columns = slice(None) if order is None else torch.tensor(order, device="cpu").argsort()

    def rows(start: int, stop: int) -> torch.Tensor:
        values = stored.rows(start, stop)
        if block_type is not None:
            try:
                with np.errstate(invalid="ignore"):
                    values = torch.from_numpy(gguf.dequantize(values.numpy(), block_type))
            except NotImplementedError:
                raise CheckpointError(f"{key} is of type {kind}, which cannot be decoded. Use another file.") from None
        return values[:, columns]

    return in_steps(Spec(shape, dtype), rows, shape[-1])
