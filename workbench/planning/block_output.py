"""Describing a model to GGUF or MLX, which take its text model alone, under its family's names."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import PureWindowsPath
from typing import Any, NoReturn

from workbench.data.encoder import Encoder
from workbench.errors import ModelError, Notice
from workbench.formats.blocks import BlockFormat, BlockType, Origin, TextModel
from workbench.formats.reshaping import transposed
from workbench.models.layers import Layer, tower_modules
from workbench.planning.layer_plan import InputNorm
from workbench.planning.model_info import ModelInfo
from workbench.storage.families import family_of, text_name
from workbench.storage.gguf.model import kind_of, may_be_quantized
from workbench.storage.lazy import LazyTensor, Spec, Tensors
from workbench.storage.source import generation_settings

_NORM_BEFORE = {
    **dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_qkv", "attn_gate", "ssm_alpha", "ssm_beta"), "attn_norm"),
    **dict.fromkeys(("ffn_gate", "ffn_up"), "ffn_norm"),
    "output": "output_norm",
}


@dataclass(frozen=True)
class Target:
    """A model, and the format that it is to be written in."""

    info: ModelInfo
    format: BlockFormat
    origin: Origin
    names: Mapping[str, str]
    """The family's name for each tensor of the text model, by its key in the source."""

    @classmethod
    def of(cls, info: ModelInfo, output_format: BlockFormat, tokenizer: Any = None) -> "Target":
        """Raises ModelError if the format cannot hold the model. `tokenizer` is one that the call was given."""
        skeleton, model = info.skeleton, info.skeleton.model
        family, config = family_of(model.config, output_format.runtime), model.config.get_text_config()
        if skeleton.stacks:
            raise ModelError(f"The experts of {skeleton.checkpoint.name} are stored in a form that is not known.")
        towers = tower_modules(model)
        names = {
            key: text_name(name, config.model_type)
            for name, key in skeleton.keys.items()
            if model.get_submodule(name.rpartition(".")[0]) not in towers
        }
        name = PureWindowsPath(skeleton.checkpoint.name).name.removesuffix(".gguf") or family.title
        own, derived = Encoder(tokenizer, lambda: info.tokenizer).tokenizer, info.derived if tokenizer is None else {}
        of_loaded = getattr(skeleton.checkpoint.model, "generation_config", None)
        generation = of_loaded.to_diff_dict() if of_loaded else generation_settings(skeleton.checkpoint.folder)
        return cls(info, output_format, Origin(name, family, config, skeleton.dtype, own, generation, derived), names)

    def name_of(self, layer: Layer) -> str:
        return self.names[f"{layer.key}.weight"].removesuffix(".weight")

    def holds(self, key: str) -> bool:
        """Whether a tensor, or a part of a quantized layer, belongs to the text model."""
        return key in self.names or f"{key.rpartition('.')[0]}.weight" in self.names

    def may_quantize(self, layer: Layer) -> bool:
        """The runtimes want routers and position embeddings as they are."""
        gguf_name = self.holds(f"{layer.key}.weight") and self.origin.family.gguf_name(self.name_of(layer))
        return bool(gguf_name and may_be_quantized(gguf_name))

    def fitted(self, wanted: BlockType, layer: Layer) -> BlockType | None:
        """The nearest type whose blocks divide the layer's inputs."""
        return self.format.fitted(wanted, self.name_of(layer), layer.columns, self.origin)

    def norm_before(self, layer: Layer) -> InputNorm | None:
        family = self.origin.family
        gguf_name = family.gguf_name(self.name_of(layer)) or ""
        norm = _NORM_BEFORE.get(kind_of(gguf_name).removesuffix("_exps").removesuffix("_shexp"))
        wanted = gguf_name.rpartition(".")[0] + f".{norm}" if layer.block is not None else norm
        if family.architecture.startswith("qwen35") and wanted:
            wanted = wanted.replace("ffn_norm", "post_attention_norm")
        name = self._modules.get(wanted)
        return InputNorm(name, float(family.norms_from_zero)) if name else None

    @cached_property
    def _modules(self) -> dict[str | None, str]:
        """The model's name for each module that GGUF has one for."""
        keys = self.info.skeleton.keys
        names = {
            self.origin.family.gguf_name(self.names[keys[name]]): name for name in keys if keys[name] in self.names
        }
        return {
            theirs.removesuffix(".weight"): ours.removesuffix(".weight") for theirs, ours in names.items() if theirs
        }

    def text_model(
        self, stored: Mapping[str, Spec], types: Mapping[Layer, BlockType], label: str | None = None
    ) -> TextModel:
        """`stored` has the source's keys, with the parts of each layer in `types`. Specs are enough for the size."""
        by_name = {self.name_of(layer): kind for layer, kind in types.items()}
        tensors: Tensors = {}
        for key, spec in stored.items():
            if self.holds(key):
                layer, _, part = key.rpartition(".")
                name = self.names.get(key) or self.names[f"{layer}.weight"].removesuffix("weight") + part
                tensor = spec if isinstance(spec, LazyTensor) else LazyTensor(spec.shape, spec.dtype, _unwritten)
                is_turned = self.origin.family.is_transposed(name) and name.removesuffix(".weight") not in by_name
                tensors[name] = transposed(tensor) if is_turned else tensor
        if "lm_head.weight" in tensors and self.origin.family.assumes.get("tie_word_embeddings"):
            raise ModelError(
                f"{self.format.runtime} ties the head of every {self.origin.family.title} to its embedding."
            )
        return TextModel(self.origin, tensors, by_name, label)

    def notices(self) -> Iterator[Notice]:
        if len(self.names) < len(set(self.info.skeleton.keys.values())):
            yield Notice("warning", f"The {self.format.title} output has the text model alone, and reads no images.")
        yield from self.format.notices(self.origin)


def _unwritten(start: int, stop: int) -> NoReturn:
    raise AssertionError("A planned tensor has no values.")
