"""How sentence-transformers turns a model's hidden states into one embedding, as its files in a folder say."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from workbench.errors import ModelError
from workbench.storage.shards import read_weights
from workbench.storage.side_files import CONFIG, read_json

_MODULES = "modules.json"


def _weighted_mean(hidden: torch.Tensor) -> torch.Tensor:
    weights = torch.arange(1, hidden.shape[1] + 1, device=hidden.device)
    return (hidden * weights[:, None]).sum(1) / weights.sum()


_MODES: dict[str, tuple[str, Callable[[torch.Tensor], torch.Tensor]]] = {
    "cls": ("cls_token", lambda hidden: hidden[:, 0]),
    "max": ("max_tokens", lambda hidden: hidden.amax(1)),
    "mean": ("mean_tokens", lambda hidden: hidden.mean(1)),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda hidden: hidden.sum(1) / hidden.shape[1] ** 0.5),
    "weightedmean": ("weightedmean_tokens", _weighted_mean),
    "lasttoken": ("lasttoken", lambda hidden: hidden[:, -1]),
}
"""Each with the name of its switch in older files, in the order in which those are joined."""
_ACTIVATIONS = {kind.__name__: kind for kind in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.SiLU, nn.Sigmoid)}


def listed_modules(folder: Path | None) -> list[tuple[str, Path]]:
    """The class and the folder of each module that a sentence-transformers model lists. Others list none."""
    with suppress(OSError, ValueError, RecursionError, KeyError, TypeError, AttributeError):
        entries = json.loads((folder / _MODULES).read_bytes())  # type: ignore[operator]
        return [(entry["type"].rpartition(".")[2], folder / Path(entry["path"]).name) for entry in entries]  # type: ignore[operator]
    return []


def is_embedder(folder: Path | None) -> bool:
    return any(kind == "Pooling" for kind, _ in listed_modules(folder))


class Pooling:
    """Without any such files it takes the mean, as sentence-transformers does."""

    def __init__(self, folder: Path | None) -> None:
        self._modules = [(kind, path) for kind, path in listed_modules(folder) if kind != "Transformer"]
        encoding, model = (
            read_json(folder / name) if folder and (folder / name).is_file() else {}
            for name in ("sentence_bert_config.json", "config_sentence_transformers.json")
        )
        length, prompts = encoding.get("max_seq_length"), model.get("prompts")
        self.max_length: int | None = length if type(length) is int and length > 2 else None
        self.lowercases = bool(encoding.get("do_lower_case"))
        self.prompt = str(prompts.get(str(model.get("default_prompt_name"))) or "") if isinstance(prompts, dict) else ""

    def __call__(self, hidden: torch.Tensor) -> torch.Tensor:
        """Embeddings of unit length, from the hidden states of rows that have no padding."""
        values = hidden.float()
        for step in self._steps:
            values = step(values)
        return nn.functional.normalize(values, dim=-1)

    @cached_property
    def _steps(self) -> list[Callable[[torch.Tensor], torch.Tensor]]:
        try:
            return [self._step(*module) for module in self._modules] or [_MODES["mean"][1]]
        except (KeyError, TypeError) as error:
            raise _unmeasurable(f"its files have no usable {error}") from None

    def _step(self, kind: str, folder: Path) -> Callable[[torch.Tensor], torch.Tensor]:
        if kind == "Normalize":
            return lambda values: nn.functional.normalize(values, dim=-1)
        if kind == "Dropout":
            return nn.Identity()
        if kind not in ("Pooling", "Dense"):
            raise _unmeasurable(f"its {_MODULES} lists the module {kind}")
        settings = read_json(folder / CONFIG)
        if kind == "Dense":
            return _dense(settings, folder)
        if self.prompt and not settings.get("include_prompt", True):
            raise _unmeasurable("it leaves its prompt out of the pooling")
        switched_on = [mode for mode, (switch, _) in _MODES.items() if settings.get(f"pooling_mode_{switch}")]
        modes = settings.get("pooling_mode") or switched_on or "mean"
        pools = [_MODES[mode][1] for mode in ([modes] if isinstance(modes, str) else modes)]
        return lambda hidden: torch.cat([pool(hidden) for pool in pools], dim=-1)


def _dense(settings: dict[str, Any], folder: Path) -> Callable[[torch.Tensor], torch.Tensor]:
    if settings.get("use_residual") or settings.get("module_input_name", "sentence_embedding") != "sentence_embedding":
        raise _unmeasurable(f"{folder.name} is no plain projection of the embedding")
    activate = _ACTIVATIONS[str(settings.get("activation_function", "Tanh")).rpartition(".")[2]]()
    stored = {name: tensor.read().float() for name, tensor in read_weights(folder).items()}
    weight, bias = stored["linear.weight"], stored.get("linear.bias", torch.zeros(()))
    return lambda values: activate(values @ weight.to(values.device).T + bias.to(values.device))


def _unmeasurable(reason: str) -> ModelError:
    return ModelError(
        f"Workbench cannot compute this model's embeddings, since {reason}. Recipes that need no data still work on "
        "it, with evaluate=False."
    )
