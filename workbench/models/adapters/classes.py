"""The class that an adapter was trained on, and the config of the merged model."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import nn

from workbench.errors import CheckpointError, ModelError, some
from workbench.formats.reading import dense_tensors
from workbench.models.adapters.merging import Adapter, merged
from workbench.models.adapters.settings import Settings
from workbench.models.adapters.stored import AdapterFile, unplaced_error
from workbench.models.conversion import specs_of, to_modules
from workbench.models.offload import missing_names
from workbench.models.sharing import declared_ties
from workbench.models.skeleton import empty_model, load_config, model_class
from workbench.models.tasks import saved_class
from workbench.storage.lazy import Tensors
from workbench.storage.source import Checkpoint

_MAPPINGS = {
    "CAUSAL_LM": ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT"),
    "SEQ_2_SEQ_LM": ("SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ"),
    "SEQ_CLS": ("SEQUENCE_CLASSIFICATION",),
    "TOKEN_CLS": ("TOKEN_CLASSIFICATION",),
    "QUESTION_ANS": ("QUESTION_ANSWERING",),
}
"""For each of peft's tasks, transformers' tables of classes. FEATURE_EXTRACTION takes the model without a head."""
_HAVE_LABELS = ("ForSequenceClassification", "ForTokenClassification")
_OF_THE_TRAINING = ("id2label", "label2id", "problem_type", "pad_token_id")


def merged_from_files(
    base: Checkpoint, file: AdapterFile, settings: Settings, own_config: dict[str, Any], trust_remote_code: bool
) -> Checkpoint:
    """`own_config` is the content of any config.json that was saved with the adapter."""
    config = load_config(base, trust_remote_code)
    model, adapter = _first_with_a_place(base, config, file, settings, trust_remote_code)
    cls = type(model)
    # A model that generates keeps all of its base's files, also the tower that its text-only class leaves out.
    saved_as, saved = saved_class(config)
    generates_still = model.can_generate() and (not _is_model_class(saved) or saved.can_generate())
    is_new_class = cls.__name__ != saved_as and not generates_still
    checkpoint = merged(base, model, adapter, is_new_class)

    content = checkpoint.config | ({"architectures": [cls.__name__]} if is_new_class else {})
    new = adapter.saved | adapter.copies
    content = _with_vocabulary(content, model, new)
    if cls.__name__.endswith(_HAVE_LABELS):
        content = _with_labels(content, own_config, model, new)
    checkpoint = replace(checkpoint, config=content)
    _require_whole(checkpoint, cls, adapter, base.name, trust_remote_code)
    return checkpoint


def _first_with_a_place(
    base: Checkpoint, config: Any, file: AdapterFile, settings: Settings, trust_remote_code: bool
) -> tuple[Any, Adapter]:
    errors, weights = [], dense_tensors(base)
    for cls in dict.fromkeys(_likely_classes(config, settings, trust_remote_code)):
        model = _empty(cls, config, base.name)
        adapter, unplaced = file.for_model(model, weights)
        if not unplaced:
            return model, adapter
        errors.append((len(unplaced), unplaced_error(file.name, unplaced, model, base.name)))
    if errors:
        raise min(errors, key=lambda error: error[0])[1]
    raise ModelError(
        f"{file.name} is for the task {settings.task_type}, for which transformers has no class of {base.name}. "
        "Name the model that it was trained on with base_model= (--base-model)."
    )


def _likely_classes(config: Any, settings: Settings, trust_remote_code: bool) -> Iterator[Any]:
    import transformers

    task, kinds = settings.task_type, (type(config), type(config.get_text_config()))
    named: Any = getattr(transformers, str(settings.auto_mapping.get("base_model_class")), None)
    if _is_model_class(named) and named.config_class in kinds:
        yield named
    if task == "CAUSAL_LM" or task not in (*_MAPPINGS, "FEATURE_EXTRACTION"):
        if task != "CAUSAL_LM" and _is_model_class(saved := saved_class(config)[1]):
            yield saved
        with suppress(ModelError):
            yield model_class(config, trust_remote_code)
    tables = [f"MODEL_FOR_{name}_MAPPING" for name in _MAPPINGS.get(task or "", ())] or ["MODEL_MAPPING"]
    for mapping in (getattr(transformers, table) for table in tables):
        found = mapping.get(type(config), ())
        yield from found if isinstance(found, tuple) else [found]


def _is_model_class(value: Any) -> bool:
    from transformers import PreTrainedModel

    return isinstance(value, type) and issubclass(value, PreTrainedModel)


def _empty(cls: Any, config: Any, source: str) -> Any:
    is_text_only = cls.config_class is not type(config) and cls.config_class is type(config.get_text_config())
    return empty_model(cls, copy.deepcopy(config.get_text_config() if is_text_only else config), source)


def _with_vocabulary(content: dict[str, Any], model: Any, new: Tensors) -> dict[str, Any]:
    """The config with the height of a table that was resized for added tokens."""
    try:
        table = model.get_input_embeddings()
    except NotImplementedError:
        return content
    names = (f"{name}.weight" for name, module in model.named_modules(remove_duplicate=False) if module is table)
    size = next((new[name].shape[0] for name in names if name in new and len(new[name].shape) == 2), None)
    if size is None or size == len(table.weight):
        return content
    if not isinstance(text := content.get("text_config"), dict):
        return content | {"vocab_size": size}
    outer = {"vocab_size": size} if "vocab_size" in content else {}
    return content | outer | {"text_config": text | {"vocab_size": size}}


def _with_labels(content: dict[str, Any], own_config: dict[str, Any], model: Any, new: Tensors) -> dict[str, Any]:
    """The config with a label for each output of the trained head. An adapter does not hold their names."""
    *_, head = (f"{name}.weight" for name, module in model.named_modules() if isinstance(module, nn.Linear))
    content = content | {key: own_config[key] for key in _OF_THE_TRAINING if key in own_config}
    if head not in new or not new[head].shape:
        return content
    count, labels = new[head].shape[0], content.get("id2label")
    if isinstance(labels, dict) and len(labels) == count:
        return content
    names = [f"LABEL_{index}" for index in range(count)]
    labelled: dict[str, Any] = {"id2label": {str(index): name for index, name in enumerate(names)}}
    labelled["label2id"] = {name: index for index, name in enumerate(names)}
    return {key: value for key, value in content.items() if key != "num_labels"} | labelled


def _require_whole(checkpoint: Checkpoint, cls: Any, adapter: Adapter, base: str, trust_remote_code: bool) -> None:
    """Raise for what the adapter should have brought along, before a later check blames the base's files."""
    model = _empty(cls, load_config(checkpoint, trust_remote_code), base)
    specs = specs_of(model)
    tensors = to_modules(model, checkpoint.tensors, specs).tensors
    if misfits := [name for name, tensor in tensors.items() if tensor.shape != specs[name].shape]:
        raise CheckpointError(
            f"With {adapter.name} merged into {base}, {misfits[0]} is {list(tensors[misfits[0]].shape)} instead of "
            f"{list(specs[misfits[0]].shape)}. If tokens were added, save the adapter with save_embedding_layers=True. "
            "If not, name the model that it was trained on with base_model= (--base-model)."
        )
    ties = declared_ties(model)
    missing = missing_names(model, specs, {*tensors, *ties, *ties.values()})
    prefix = model.base_model_prefix
    if model.base_model is not model and (head := [name for name in missing if not name.startswith(f"{prefix}.")]):
        raise CheckpointError(
            f"Neither {adapter.name} nor {base} has {some(head)}, which {cls.__name__} needs. Save the adapter with "
            "its head among the modules_to_save."
        )
