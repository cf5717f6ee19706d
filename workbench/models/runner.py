"""Running a model one block at a time, with the arguments that its own forward gives each block.

No model code is traced or rewritten. The model's forward runs with stand-ins for its blocks, which record their
arguments on the way in and hand back finished hidden states on the way out.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from workbench.errors import ActivationOverflow, CheckpointError, ModelError, WorkbenchError
from workbench.models.attention import efficient_attention
from workbench.models.devices import compute_dtype
from workbench.models.layers import encoder_blocks, find_blocks, is_layer, tower_names
from workbench.models.side_channels import Arguments, Passed, SideChannels
from workbench.models.skeleton import Skeleton
from workbench.models.weight_loader import LoadBlock, ModuleLoader, replacing_forwards
from workbench.samples import Sample, Samples

ENCODED = "encoded"
"""The name under which an encoder's output is passed to the decoder's blocks."""

_PROBE_LOGITS = 256
_FP16_MAX = torch.finfo(torch.float16).max
_FP16_HEADROOM = 4
"""This is enough because a model's largest activations hardly depend on the text."""
_FP16_MAX_KL = 1e-3
"""This is about what bf16 itself adds."""
_FP16_COMPARED_TOKENS = 64


class StopForward(Exception):
    """Ends a forward pass that has given what was wanted of it."""


@dataclass
class Batch:
    """Samples on their way through the blocks. Only `hidden` and `passed` change on the way."""

    samples: Samples
    hidden: torch.Tensor
    """On the device or on the CPU."""
    calls: dict[int, Arguments]
    """Each block's other arguments, as far as the samples decide them. A block that text skips has no entry."""
    passed: Passed = field(default_factory=dict)
    is_in_decoder: bool = False
    """Whether `hidden` is a decoder's even for its first block, which otherwise gets that of the encoder's last."""


class SequentialRunner:
    """Runs a skeleton block by block. Building one checks that this gives the model's own logits.

    `start` embeds a batch, `run_on_device` takes it through a block that `module_loader` has filled, and `logits`
    applies the head. If any of `samples` has images or sound, the check is made on one of those.
    """

    def __init__(
        self, skeleton: Skeleton, device: torch.device, dtype: torch.dtype, samples: Sequence[Sample] = ()
    ) -> None:
        self.model, self.task = skeleton.model, skeleton.task
        self.device = device
        self.blocks = find_blocks(self.model)
        self.first_decoder_block = len(encoder_blocks(self.model)) or None
        """For an encoder-decoder."""
        with_media = min((sample for sample in samples if sample.has_media), key=len, default=None)
        self._probe_samples = with_media.alone() if with_media else self.task.probe()
        self._unloaded_towers = tower_names(self.model)
        self.module_loader = ModuleLoader(skeleton, device, dtype)
        self._streamed_embedding: list[str] = []
        self._streamed_head: list[str] = []
        self._fill_outside_blocks()
        try:
            # A few of the weights show the wiring as well as all of them, unless they overflow or give no signal.
            with self.module_loader.abridged(_PROBE_LOGITS) as load:
                self._learn_and_check(load, slice(_PROBE_LOGITS))
        except ModelError:
            with self.keeping_head():
                self._learn_and_check(self.module_loader.loaded, slice(None))

    @property
    def splits_by_sample(self) -> bool:
        """Whether some of a batch's samples can go on by themselves, from a slice of its hidden states."""
        return self._token_axis == 1 and not self._probe_passed

    @property
    def passes_values(self) -> bool:
        """Whether any block reads more of an earlier one than its hidden states."""
        return any(not name.endswith(".added") for name in self._probe_passed)

    def start(self, samples: Samples) -> Batch:
        """The batch as it enters the first block, with its hidden states on the device."""
        batch = Batch(samples, torch.empty(0), {})
        adding = self._adding if samples.extras else set()

        def record(index: int, *args: Any, **kwargs: Any) -> Any:
            hidden, arguments = _split_arguments(args, kwargs)
            if not batch.calls:
                batch.hidden = hidden
            if index in adding:  # The block before gave zeros, so this is what the model adds in between.
                batch.passed[_added_before(index)] = hidden.to("cpu", copy=True)
            batch.calls[index] = self._channels.without_passed(index, arguments)
            if index == max(self._extra_outputs):
                raise StopForward
            return self._as_output(index, torch.zeros_like(hidden) if index + 1 in adding else hidden)

        with suppress(StopForward):
            self._forward(samples, record)
        return batch

    def run_on_device(self, index: int, batch: Batch) -> torch.Tensor:
        """The hidden states after a loaded block. Whatever else the block gives goes into `batch.passed`.

        Blocks run in order, each as often as needed until the caller makes its result `batch.hidden`.
        """
        with self._checking_fp16_range(index):
            hidden, given = self._call(index, batch)
        batch.passed = self._channels.still_needed(index, batch.passed) | given
        return hidden

    def run(self, index: int, batch: Batch) -> torch.Tensor:
        """Like `run_on_device`, with the result on the CPU."""
        return self.run_on_device(index, batch).cpu()

    def output(self, index: int, batch: Batch) -> torch.Tensor:
        """Like `run_on_device`, but the batch does not change."""
        return self._call(index, batch)[0]

    def peek(self, index: int, batch: Batch, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Like `output`, with the result on the CPU. Give `dtype` if the block is loaded in another than the usual."""
        return self._call(index, batch, dtype)[0].cpu()

    def logits(self, batch: Batch, positions: slice = slice(None)) -> torch.Tensor:
        """The task's outputs at these positions of a batch that has passed the last block."""
        samples = batch.samples if self.first_decoder_block else Samples(batch.samples.ids)  # No tower need run.
        if self._token_axis is None:
            return self._logits(samples, batch.hidden)[:, positions]
        hidden = batch.hidden[(*[slice(None)] * self._token_axis, positions)]
        return self._logits(replace(samples, ids=samples.ids[:, positions]), hidden)

    def run_outside(self, batch: Batch, with_towers: bool = False, with_head: bool = False) -> None:
        """Show a batch that has passed the last block to the layers outside the blocks. The head sees its input."""

        def stop(*_: Any) -> None:
            raise StopForward

        head = self.model.get_output_embeddings()
        with replacing_forwards({} if head is None or with_head else {head: stop}), suppress(StopForward):
            self._logits(batch.samples, batch.hidden) if with_towers else self.logits(batch)

    def enter_decoder(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """The decoder's first hidden states and the encoder's output, for a batch that has passed the encoder."""
        last, found = batch.hidden.to(self.device, self.module_loader.dtype), list[torch.Tensor]()

        def stand_in(index: int, *args: Any, **kwargs: Any) -> Any:
            if index != self.first_decoder_block:
                return self._as_output(index, last)
            found.insert(0, _split_arguments(args, kwargs)[0])
            raise StopForward

        with self._watching_encoder(found.append), suppress(StopForward):
            self._forward(batch.samples, stand_in)
        hidden, encoded = found
        return hidden, encoded

    @contextmanager
    def keeping_towers(self, wanted: bool = True) -> Iterator[None]:
        """Keep the towers loaded for many samples with images or sound."""
        names = self._unloaded_towers if wanted else []
        with ExitStack() as loaded:
            for name in names:
                loaded.enter_context(self.module_loader.loaded(name))
            if names:
                self._unloaded_towers = []
                loaded.callback(setattr, self, "_unloaded_towers", names)
            yield

    def keeping_embedding(self, tokens: int) -> AbstractContextManager[None]:
        """Keep the embedding on the device for calls of `start`, if they look up more tokens than it has rows."""
        loader = self.module_loader.loader
        return loader.keeping(name for name in self._streamed_embedding if tokens > loader.tensor(name).height)

    def keeping_head(self) -> AbstractContextManager[None]:
        """Keep the head on the device for many calls of `logits`."""
        return self.module_loader.loader.keeping(self._streamed_head)

    def probe(self, index: int) -> Batch:
        """A small batch that `peek` can put through this block, to observe how that is wired."""
        is_in_decoder = self.first_decoder_block is not None and index >= self.first_decoder_block
        return replace(self._probes[is_in_decoder], passed=dict(self._probe_passed))

    def probe_logits(self) -> torch.Tensor:
        """The logits of the model's own forward for the probe's tokens, on the CPU."""

        def load_and_run(index: int, *args: Any, **kwargs: Any) -> Any:
            with self.module_loader.loaded(self.blocks[index]) as block:
                return type(block).forward(block, *args, **kwargs)

        return self._forward(self._probe_samples, load_and_run).float().cpu()

    def _call(self, index: int, batch: Batch, dtype: torch.dtype | None = None) -> tuple[torch.Tensor, Passed]:
        if index not in batch.calls:
            return batch.hidden.to(dtype or batch.hidden.dtype), {}
        hidden, entering = batch.hidden, {}
        if index == self.first_decoder_block and not batch.is_in_decoder:
            hidden, entering[ENCODED] = self.enter_decoder(batch)
        hidden = hidden.to(self.device, dtype or hidden.dtype, copy=True)
        arguments, passed = batch.calls[index], batch.passed | entering
        if _added_before(index) in passed:
            hidden = hidden + passed[_added_before(index)].to(hidden)
        if dtype is not None:
            arguments, passed = tree_map_only(torch.Tensor, partial(_floats_to, dtype), (arguments, passed))
        arguments = self._channels.supply(index, arguments, passed, self.device)
        args = (value for place, value in arguments.items() if isinstance(place, int))
        kwargs = {place: value for place, value in arguments.items() if isinstance(place, str)}
        with efficient_attention(self.device, hidden):
            output = self.model.get_submodule(self.blocks[index])(hidden, *args, **kwargs)
        given = {name: value.cpu() for name, value in entering.items()}
        return _hidden_of(output), given | self._channels.collect(index, arguments, output)

    @contextmanager
    def _checking_fp16_range(self, index: int) -> Iterator[None]:
        """A CPU runs a float16 model in fp32, which would hide an overflow that every reader meets."""

        def check(_: nn.Module, args: tuple[Any, ...], output: Any) -> None:
            for values in (*args[:1], _hidden_of(output)):
                if values.numel() and max(abs(float(end)) for end in values.detach().aminmax()) > _FP16_MAX:
                    raise overflow_error(self)

        with ExitStack() as hooks:
            if self.module_loader.skeleton.dtype == torch.float16 and self.module_loader.dtype != torch.float16:
                block = self.model.get_submodule(self.blocks[index])
                for module in (block, *filter(is_layer, block.modules())):
                    hooks.enter_context(module.register_forward_hook(check))
            yield

    def _logits(self, samples: Samples, hidden: torch.Tensor) -> torch.Tensor:
        hidden = hidden.to(self.device)
        return self._forward(samples, lambda index, *_, **__: self._as_output(index, hidden))

    def _forward(self, samples: Samples, stand_in: Callable[..., Any]) -> torch.Tensor:
        """The outputs of the model's own forward, with `stand_in(index, ...)` called in place of each block."""
        forwards = {self.model.get_submodule(name): partial(stand_in, index) for index, name in enumerate(self.blocks)}
        with replacing_forwards(forwards), self.keeping_towers(samples.has_media):
            return self.task.run(self.model, samples, self.device, self.module_loader.dtype)

    def _watching_encoder(self, see: Callable[[torch.Tensor], None]) -> AbstractContextManager[Any]:
        encoder = self.model.get_encoder() if self.first_decoder_block else nn.Module()
        return encoder.register_forward_hook(lambda _, __, output: see(output[0]))

    def _as_output(self, index: int, hidden: torch.Tensor) -> Any:
        """Hidden states in the form that this block returns them in."""
        extra = self._extra_outputs[index]
        return hidden if extra is None else (hidden, *[None] * extra)

    def _fill_outside_blocks(self) -> None:
        """The embedding and the head are read as they are needed, towers for images and sound, and all else now."""
        names = {module: name for name, module in self.model.named_modules()}
        embedding, head = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        if isinstance(embedding, nn.Embedding):
            skeleton = self.module_loader.skeleton
            table = skeleton.tensor(f"{names[embedding]}.weight")
            # An encoder and its decoder each have a module of their own for the one table.
            for name in (name for module, name in names.items() if isinstance(module, nn.Embedding)):
                is_shared = self.first_decoder_block and f"{name}.weight" in skeleton.keys
                if name == names[embedding] or (is_shared and skeleton.tensor(f"{name}.weight") is table):
                    self.module_loader.stream_embedding(name)
                    self._streamed_embedding.append(f"{name}.weight")
        if type(head) is nn.Linear:
            self.module_loader.stream_head(names[head])
            self._streamed_head.append(f"{names[head]}.weight")
        streamed = self._streamed_embedding + self._streamed_head
        elsewhere = tuple(f"{name}." for name in (*self.blocks, *self._unloaded_towers))
        for parameter in self.module_loader.skeleton.keys:
            if parameter not in streamed and not parameter.startswith(elsewhere):
                self.module_loader.fill(parameter)

    def _learn_and_check(self, load: LoadBlock, compared: slice) -> None:
        """Learn how the blocks are called. Then run them one by one, and compare this part of the logits."""
        self._extra_outputs: dict[int, int | None] = {}
        """How many values each block returns after its hidden states. It is None if they are not in a tuple."""
        self._channels = SideChannels()
        self._probe_passed: Passed = {}
        self._adding: set[int] = set()
        """The blocks to whose input the model adds something of an image, as Qwen3-VL does."""
        self._token_axis: int | None = None
        try:
            expected = self._learn(load)[..., compared].float()
            batch = self.start(self._probe_samples)
            self._probes = [replace(batch, hidden=batch.hidden.cpu())]
            self._probe_passed |= batch.passed
            for index, name in enumerate(self.blocks):
                if index == self.first_decoder_block:
                    self._probes.append(replace(batch, hidden=self.enter_decoder(batch)[0].cpu(), is_in_decoder=True))
                with load(name):
                    batch.hidden = self.run_on_device(index, batch)
                self._probe_passed |= batch.passed
            has_signal = compared.stop is None or expected.any()
            if not has_signal or not is_close(self.logits(batch)[..., compared], expected, 1e-3):
                raise self._refusal("doing so does not give its own logits")
            self._learn_token_axis(batch, expected, compared)
        except (WorkbenchError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # The model's code may fail in any way at being taken apart.
            raise self._refusal(f"{type(error).__name__}: {error}") from error

    def _learn(self, load: LoadBlock) -> torch.Tensor:
        """Watch the model's own forward on the probe's tokens, and return its logits."""
        samples, order = self._probe_samples, list[int]()
        may_add, before = samples.extras and not self.first_decoder_block, list[torch.Tensor]()

        def load_and_run(index: int, *args: Any, **kwargs: Any) -> Any:
            order.append(index)
            hidden, arguments = _split_arguments(args, kwargs)
            if before and not hidden.equal(before.pop()):
                self._adding.add(index)
                self._channels.keep_until(index, _added_before(index))
            with load(self.blocks[index]) as block, efficient_attention(self.device, hidden):
                output = self._channels.learn(index, arguments, partial(type(block).forward, block, *args, **kwargs))
            self._extra_outputs[index] = None if isinstance(output, torch.Tensor) else len(output) - 1
            if may_add:
                before.append(_hidden_of(output).clone())
            return output

        with self._watching_encoder(partial(self._channels.watch, ENCODED)):
            logits = self._forward(samples, load_and_run)
        self._channels.finish_learning()
        if not order or order != sorted(set(order)):
            raise self._refusal("it does not run each of its blocks once, in order")
        if self.task.is_per_token and logits.shape[:-1] != samples.ids.shape:
            raise self._refusal("it does not give one row of logits for each token")
        return logits

    def _learn_token_axis(self, batch: Batch, expected: torch.Tensor, compared: slice) -> None:
        """Find the axis of the hidden states whose slices give slices of the logits, if there is one."""
        tokens = batch.samples.ids.shape[1]
        positions = slice(1, min(tokens - 1, 6))
        for axis, size in enumerate(batch.hidden.shape):
            if size == tokens > 2 and self.task.is_per_token:
                self._token_axis = axis
                with suppress(RuntimeError, ValueError, IndexError):
                    # Products of another size round differently in 16 bits. A wrong axis is far further off.
                    if is_close(self.logits(batch, positions)[..., compared], expected[:, positions], 0.05):
                        return
        self._token_axis = None

    def _refusal(self, reason: str) -> ModelError:
        return ModelError(
            f"{type(self.model).__name__} cannot be run one block at a time ({reason}). "
            "Recipes that need no data still work on it, with evaluate=False."
        )


def is_close(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    """Whether the norm of the difference is within `tolerance` of the norm of `expected`."""
    return actual.shape == expected.shape and bool((actual.float() - expected).norm() <= tolerance * expected.norm())


def _split_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[torch.Tensor, Arguments]:
    """The hidden states in a call of a block, and the other arguments."""
    arguments: Arguments = dict([*enumerate(args), *kwargs.items()])
    return arguments.pop(0 if args else "hidden_states"), arguments


def _added_before(index: int) -> str:
    return f"{index}.added"


def _hidden_of(output: Any) -> torch.Tensor:
    return output if isinstance(output, torch.Tensor) else output[0]


def _floats_to(dtype: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def runner_for(skeleton: Skeleton, device: torch.device, samples: Sequence[Sample] = ()) -> SequentialRunner:
    """A runner for such samples, in the dtype that suits the device."""
    return SequentialRunner(skeleton, device, compute_dtype(device, skeleton.dtype), samples)


def overflow_error(runner: SequentialRunner) -> ActivationOverflow:
    skeleton = runner.module_loader.skeleton
    dtype = str(skeleton.dtype).removeprefix("torch.")
    remedy = "Convert it to bfloat16." if dtype == "float16" else "Check that the model itself works."
    return ActivationOverflow(f"{skeleton.checkpoint.name} gives NaN or infinite activations in {dtype}. {remedy}")


def fp16_if_safe(skeleton: Skeleton, device: torch.device, samples: Sequence[Sample]) -> SequentialRunner:
    """A runner in fp16 if that predicts `samples` as fp32 does, with no activation near its limit. Else one in fp32."""
    exact = SequentialRunner(skeleton, device, torch.float32, samples)
    expected, largest = _predictions(exact, samples)
    if not _FP16_HEADROOM * largest < _FP16_MAX:
        return exact
    with suppress(ModelError, CheckpointError):  # Weights or activations have overflowed.
        half = SequentialRunner(skeleton, device, torch.float16, samples)
        actual, _ = _predictions(half, samples)
        if torch.cat(list(map(skeleton.task.divergence, expected, actual))).mean() <= _FP16_MAX_KL:
            return half
    return SequentialRunner(skeleton, device, torch.float32, samples)  # The second has refilled the skeleton.


def _predictions(runner: SequentialRunner, samples: Sequence[Sample]) -> tuple[list[torch.Tensor], float]:
    """The outputs at the end of each sample, and the largest activation in any block."""
    batches = [runner.start(sample.alone()) for sample in samples]
    largest = torch.zeros((), device=runner.device)

    def watch(_: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        for values in (*args[:1], output[0] if isinstance(output, tuple) else output):
            if torch.is_tensor(values) and values.is_floating_point() and values.numel():
                largest.copy_(torch.maximum(largest, values.abs().max()))

    for index, name in enumerate(runner.blocks):
        with runner.module_loader.loaded(name) as block, ExitStack() as hooks:
            for module in block.modules():
                hooks.enter_context(module.register_forward_hook(watch))
            for batch in batches:
                batch.hidden = runner.run_on_device(index, batch)
    with runner.keeping_head():
        logits = [runner.logits(batch, slice(-_FP16_COMPARED_TOKENS, None))[0].float() for batch in batches]
    return logits, float(largest)
