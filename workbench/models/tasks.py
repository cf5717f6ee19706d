"""What a model is for: the class that runs it, the inputs that it takes, and the outputs by which it is judged."""

import inspect
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch

from workbench.errors import ModelError
from workbench.models.pooling import Pooling, is_embedder
from workbench.samples import Extras, RowForm, RowKind, Sample, Samples

TaskName = Literal["generation", "translation", "transcription", "embedding", "reranking", "classification", "tagging"]

_PROBE_TOKENS = 12
_SHOWN = 4
_SENTENCE_TRANSFORMERS = "sentence-transformers"
_HEADS = ("ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering", "ForMaskedLM")
_SUPPORTED = (
    "Workbench takes language models, also those that see or hear, text encoder-decoders, speech recognizers such as "
    "Whisper, and text embedding models, rerankers and classifiers."
)


class Task:
    """Predicting the next token. Subclasses are the other tasks.

    Every task's outputs are of shape (samples, positions, values). The values are logits, or else an embedding.
    """

    name: TaskName = "generation"
    title = "text generation"
    damage = "KL"
    """What the figure is called that says how far two models' outputs lie apart."""
    predicts_next = True
    is_per_token = True
    """Whether it has an output for each token, and not for each sample."""
    bypassing_loader: str | None = None
    """What usually runs such a model, if that does so without calling it as a whole."""
    _kind: RowKind = "text"
    _ids_keyword = "input_ids"
    _outputs_per_row = 1

    def __init__(self, model: Any) -> None:
        self._config = model.config
        self._keywords = frozenset(inspect.signature(type(model).forward).parameters)

    @cached_property
    def form(self) -> RowForm:
        names = (f"{kind}_token_{word}" for kind in ("image", "video", "audio") for word in ("id", "index"))
        placeholders = frozenset(token for name in names if type(token := getattr(self._config, name, None)) is int)
        inputs = {"image": {"pixel_values", "image_pixel_values"}, "audio": {"input_features", "input_values"}}
        media = frozenset(kind for kind in inputs if inputs[kind] & self._keywords and self.predicts_next)
        return RowForm(self._kind, media, placeholders, self._keywords)

    @property
    def max_positions(self) -> int | None:
        """The most tokens in a sample. Some configs give -1 for no limit."""
        return max(getattr(self._config.get_text_config(), "max_position_embeddings", None) or 0, 0) or None

    def probe(self) -> Samples:
        """A few arbitrary tokens."""
        vocabulary = self._config.get_text_config().vocab_size
        return Samples(torch.linspace(vocabulary // 8, vocabulary // 2, _PROBE_TOKENS, device="cpu").long()[None])

    def arguments(self, samples: Samples, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
        """The keywords that give the model these samples."""
        extras = samples.extras.read() if samples.extras else {}
        moved = {name: x.to(device, dtype if x.is_floating_point() else x.dtype) for name, x in extras.items()}
        return {self._ids_keyword: samples.ids.to(device), **moved}

    def run(self, model: Any, samples: Samples, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
        """The outputs of the model's own forward."""
        has_cache = self.predicts_next or "use_cache" in self._keywords
        settings = {"use_cache": False} if has_cache else {}
        return self._outputs(model(**self.arguments(samples, device, dtype), **settings, return_dict=True))

    def counted(self, samples: Samples) -> torch.Tensor | None:
        """Which positions' outputs count, or None if all do. Nothing is ever predicted from or for an image's token."""
        if not (samples.extras and self.form.placeholders):
            return None
        is_text = ~torch.isin(samples.ids, torch.tensor(list(self.form.placeholders), device="cpu"))
        return is_text & is_text.roll(-1, 1)

    def output_count(self, sample: Sample) -> int:
        """How many of its positions count."""
        counted = self.counted(sample.alone())
        return (len(sample) if counted is None else int(counted.sum())) if self.is_per_token else self._outputs_per_row

    def divergence(self, original: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
        """How far the `other` outputs lie from the `original` ones, at each position."""
        log_p = original.log_softmax(-1)
        return (log_p.exp() * (log_p - other.log_softmax(-1))).sum(-1)

    def random_gradient(self, outputs: torch.Tensor, draws: torch.Tensor) -> torch.Tensor:
        """A gradient at the outputs whose mean square is the curvature of `divergence`.

        `draws` has a number from 0 to 1 for each position. For logits it picks the token of a cross-entropy.
        """
        probabilities = outputs.softmax(-1)
        drawn = torch.searchsorted(probabilities.cumsum(-1), draws).clamp_(max=probabilities.shape[-1] - 1)
        return probabilities.scatter_add_(-1, drawn, torch.full_like(draws, -1.0))

    def in_words(self, outputs: torch.Tensor, ids: torch.Tensor, tokenizer: Any) -> str:
        """One sample's outputs, for a person to read."""
        return str(tokenizer.decode(outputs.argmax(-1).tolist(), skip_special_tokens=True))

    def _outputs(self, output: Any) -> torch.Tensor:
        return output.logits


class Translation(Task):
    """A decoder that writes text for what an encoder has read."""

    name: TaskName = "translation"
    title = "text to text"
    bypassing_loader = "An encoder-decoder's generate"
    _kind: RowKind = "translation"
    _ids_keyword = "decoder_input_ids"

    @cached_property
    def form(self) -> RowForm:
        return RowForm(self._kind, keywords=self._keywords, decoder_start=self._decoder_start)

    @property
    def _decoder_start(self) -> int:
        names = ("decoder_start_token_id", "bos_token_id", "eos_token_id")
        configs = (self._config, self._config.get_text_config())
        return next((x for name in names for config in configs if type(x := getattr(config, name, None)) is int), 0)

    def probe(self) -> Samples:
        ids = super().probe().ids
        return Samples(ids, Extras.of({"input_ids": ids.flip(1)[:, 1:]}))


class Transcription(Translation):
    name: TaskName = "transcription"
    title = "speech recognition"
    _kind: RowKind = "speech"

    @cached_property
    def form(self) -> RowForm:
        return RowForm(
            self._kind,
            frozenset({"audio"}),
            keywords=self._keywords,
            decoder_start=self._decoder_start,
            encoder_positions=getattr(self._config, "max_source_positions", 0),
            has_languages=self._config.model_type == "whisper" and self._config.vocab_size >= 51865,
        )

    @property
    def max_positions(self) -> int | None:
        return getattr(self._config, "max_target_positions", None) or super().max_positions

    def probe(self) -> Samples:
        raise ModelError("A speech model can only be run on sound, and this step has none to give it. Remove it.")


class _ByRow(Task):
    predicts_next = False
    is_per_token = False

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        # RoBERTa and its kin count positions from after the padding's id.
        table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
        self._unused_positions = 0 if getattr(table, "padding_idx", None) is None else table.padding_idx + 1  # type: ignore[union-attr]

    @property
    def max_positions(self) -> int | None:
        positions = super().max_positions
        return positions and positions - self._unused_positions

    def probe(self) -> Samples:
        """BART's classifier reads the end token."""
        ids, end = super().probe().ids, getattr(self._config, "eos_token_id", None)
        if type(end) is int and self._config.is_encoder_decoder:
            ids[0, -1] = end
        return Samples(ids)


class Embedding(_ByRow):
    name: TaskName = "embedding"
    title = "text embedding"
    damage = "1 – cosine"
    bypassing_loader = _SENTENCE_TRANSFORMERS
    _kind: RowKind = "passage"

    def __init__(self, model: Any, folder: Path | None) -> None:
        super().__init__(model)
        self._pooling = Pooling(folder)

    @cached_property
    def form(self) -> RowForm:
        pooling = self._pooling
        return RowForm(self._kind, keywords=self._keywords, prompt=pooling.prompt, lowercases=pooling.lowercases)

    @property
    def max_positions(self) -> int | None:
        return min(filter(None, (self._pooling.max_length, super().max_positions)), default=None)

    def divergence(self, original: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
        return (original - other).square().sum(-1) / 2

    def random_gradient(self, outputs: torch.Tensor, draws: torch.Tensor) -> torch.Tensor:
        generators = (torch.Generator().manual_seed(int(draw * 2**24)) for draw in draws.flatten().tolist())
        noise = [torch.randn(outputs.shape[-1], generator=generator, device="cpu") for generator in generators]
        return torch.stack(noise).to(outputs.device).view_as(outputs)

    def in_words(self, outputs: torch.Tensor, ids: torch.Tensor, tokenizer: Any) -> str:
        return f"{', '.join(f'{value:.4f}' for value in outputs[0, :_SHOWN].tolist())}, … ({outputs.shape[1]:,} values)"

    def _outputs(self, output: Any) -> torch.Tensor:
        return self._pooling(output.last_hidden_state)[:, None]


class Classification(_ByRow):
    """Labels that do not exclude each other are each a choice of two, at a position of its own."""

    name: TaskName = "classification"
    title = "classification"
    _kind: RowKind = "labelled"

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._is_yes_or_no = self._config.num_labels == 1 or self._config.problem_type in (
            "multi_label_classification",
            "regression",
        )
        marks = ("sentence_transformers", "sbert_ce_default_activation_function")
        if self._config.num_labels == 1 or any(hasattr(self._config, mark) for mark in marks):
            self.bypassing_loader = _SENTENCE_TRANSFORMERS
        self._outputs_per_row = self._config.num_labels if self._is_yes_or_no else 1

    def in_words(self, outputs: torch.Tensor, ids: torch.Tensor, tokenizer: Any) -> str:
        if self._config.num_labels == 1:
            return f"score {float(outputs[0, 1]):.4g}"
        shares = outputs.softmax(-1)[:, 1] if self._is_yes_or_no else outputs[0].softmax(-1)
        likeliest = shares.argsort(descending=True)[:_SHOWN].tolist()
        return ", ".join(f"{self._config.id2label[label]} {shares[label]:.1%}" for label in likeliest)

    def _outputs(self, output: Any) -> torch.Tensor:
        logits = output.logits
        return torch.stack([torch.zeros_like(logits), logits], dim=-1) if self._is_yes_or_no else logits[:, None]


class Reranking(Classification):
    name: TaskName = "reranking"
    title = "reranking"
    _kind: RowKind = "pair"


class SpanExtraction(_ByRow):
    """Its two outputs are where the answer starts and where it ends."""

    name: TaskName = "classification"
    title = "extractive question answering"
    _kind: RowKind = "pair"
    _outputs_per_row = 2

    def in_words(self, outputs: torch.Tensor, ids: torch.Tensor, tokenizer: Any) -> str:
        start = int(outputs[0].argmax())
        return str(tokenizer.decode(ids[start : start + int(outputs[1, start:].argmax()) + 1].tolist()))

    def _outputs(self, output: Any) -> torch.Tensor:
        return torch.stack([output.start_logits, output.end_logits], dim=1)


class Tagging(_ByRow):
    name: TaskName = "tagging"
    title = "token classification"
    is_per_token = True
    _kind: RowKind = "labelled"

    def in_words(self, outputs: torch.Tensor, ids: torch.Tensor, tokenizer: Any) -> str:
        labelled = zip(tokenizer.convert_ids_to_tokens(ids.tolist()), outputs.argmax(-1).tolist(), strict=True)
        special = set(tokenizer.all_special_tokens)
        return " ".join(f"{token}/{self._config.id2label[label]}" for token, label in labelled if token not in special)


class MaskFilling(_ByRow):
    name: TaskName = "tagging"
    is_per_token = True
    title = "masked language modelling"
    _kind: RowKind = "masked"


def task_of(model: Any, folder: Path | None) -> Task:
    """The task of a model that `folder` has the side files of. A class of the user's own is taken to generate text."""
    from transformers import MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING

    config, names = model.config, [cls.__name__ for cls in type(model).__mro__]
    reads_text, is_stock = model.main_input_name == "input_ids", type(model).__module__.startswith("transformers.")
    head = next((head for name in names for head in _HEADS if name.endswith(head)), None)
    if head == "ForSequenceClassification" and reads_text:
        return Reranking(model) if config.num_labels == 1 else Classification(model)
    if head and reads_text:
        return dict(zip(_HEADS[1:], (Tagging, SpanExtraction, MaskFilling), strict=True))[head](model)
    if config.is_encoder_decoder:
        if model.can_generate() and type(config) in MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING and not reads_text:
            return Transcription(model)
        is_listed = type(config) in MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
        if model.can_generate() and reads_text and (is_listed or not is_stock):
            return Translation(model)
    elif model.can_generate() and not _is_masked(config):
        return Task(model)
    elif reads_text and (is_embedder(folder) or (is_stock and names[0].endswith("Model") and not config.sub_configs)):
        return Embedding(model, folder)
    elif not is_stock:
        return Task(model)
    raise _unsupported(names[0])


def task_class(config: Any, folder: Path | None) -> Any:
    """The class of transformers that a checkpoint with this config is for. One with towers is preferred."""
    import transformers

    saved_as, saved = saved_class(config)
    body = transformers.MODEL_MAPPING.get(type(config), None)
    body = body[0] if isinstance(body, tuple) else body
    if is_embedder(folder) and body:
        return saved if saved and saved_as.endswith("EncoderModel") else body
    if saved and saved_as.endswith((*_HEADS, "EncoderModel")):
        return saved
    classes = _generating_classes(config)
    is_body = saved is body and not getattr(config.get_text_config(), "tie_word_embeddings", False)
    if saved and "For" in saved_as and saved not in classes and not saved_as.endswith("ForPreTraining"):
        raise _unsupported(saved_as)
    if body and not config.is_encoder_decoder and (is_body or _is_masked(config) or (saved is body and not classes)):
        return body
    if not classes or (saved and saved_as.endswith("ForPreTraining") and saved not in classes):
        raise _unsupported(saved_as or config.model_type)
    # The causal class of a model with a tower may take only the config of its language part.
    return max(classes, key=lambda cls: (cls.__name__ == saved_as, cls.config_class is type(config)))


def remote_auto_class(config: Any, folder: Path | None) -> str | None:
    """The entry of a config's `auto_map` that names the class which the checkpoint is for."""
    offered, saved_as = getattr(config, "auto_map", {}), saved_class(config)[0]
    autos = [*(f"AutoModel{head}" for head in _HEADS if saved_as.endswith(head)), "AutoModelForCausalLM"]
    autos = ["AutoModel"] if is_embedder(folder) else [*autos, "AutoModelForSeq2SeqLM"]
    return next((auto for auto in autos if auto in offered), None)


def saved_class(config: Any) -> tuple[str, Any]:
    """The name of the class that saved this config, and that class if transformers has it."""
    import transformers

    name = (config.architectures or [""])[0]
    return name, getattr(transformers, name, None)


def _generating_classes(config: Any) -> list[Any]:
    import transformers

    kinds = ["SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ"]
    for group in [kinds] if config.is_encoder_decoder else [["CAUSAL_LM", "IMAGE_TEXT_TO_TEXT"], kinds[:1]]:
        mappings = (getattr(transformers, f"MODEL_FOR_{kind}_MAPPING") for kind in group)
        if classes := [mapping[type(config)] for mapping in mappings if type(config) in mapping]:
            return classes
    # The language part of some multimodal models is listed only under the config of the whole.
    saved_as, saved = saved_class(config)
    return [saved] if saved_as.endswith("ForCausalLM") and getattr(saved, "config_class", None) is type(config) else []


def _is_masked(config: Any) -> bool:
    """BERT and its kin have a causal class too, which is causal only if the config says so."""
    from transformers import MODEL_FOR_MASKED_LM_MAPPING

    is_causal = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    return type(config) in MODEL_FOR_MASKED_LM_MAPPING and not is_causal


def _unsupported(name: str) -> ModelError:
    return ModelError(f"{name} is for a task that cannot be compressed. {_SUPPORTED}")
