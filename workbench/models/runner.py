"""Running a model one block at a time, with the arguments that its own forward gives each block.

No model code is traced or rewritten. The model's forward runs with stand-ins for its blocks, which record their
arguments on the way in and hand back finished hidden states on the way out.
"""

from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from workbench.errors import ActivationOverflow, CheckpointError, ModelError, WorkbenchError
from workbench.models.devices import compute_dtype, efficient_attention
from workbench.models.layers import find_blocks, is_layer, tower_modules
from workbench.models.skeleton import Skeleton
from workbench.models.weight_loader import LoadBlock, ModuleLoader, replacing_forwards

Arguments = dict[int | str, Any]
"""A block's arguments other than the hidden states, by position or by keyword."""
Passed = dict[str, Any]
"""What blocks give to later ones beside hidden states, such as shared keys and values. Its tensors are on the CPU."""

_PROBE_TOKENS = 12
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

    ids: torch.Tensor
    hidden: torch.Tensor
    """On the device or on the CPU."""
    calls: dict[int, Arguments]
    """Each block's other arguments, as far as the ids decide them. A block that text skips has no entry."""
    passed: Passed = field(default_factory=dict)


class SequentialRunner:
    """Runs a skeleton block by block. Building one checks that this gives the model's own logits.

    `start` embeds a batch, `run_on_device` takes it through a block that `module_loader` has filled, and `logits`
    applies the head.
    """

    def __init__(self, skeleton: Skeleton, device: torch.device, dtype: torch.dtype) -> None:
        self.model = skeleton.model
        self.device = device
        self.blocks = find_blocks(self.model)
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

    def start(self, ids: torch.Tensor) -> Batch:
        """The batch as it enters the first block, with its hidden states on the device."""
        batch = Batch(ids, torch.empty(0), {})

        def record(index: int, *args: Any, **kwargs: Any) -> Any:
            hidden, arguments = _split_arguments(args, kwargs)
            if not batch.calls:
                batch.hidden = hidden
            batch.calls[index] = arguments
            if index == max(self._extra_outputs):
                raise StopForward
            return self._as_output(index, hidden)

        with suppress(StopForward):
            self._forward(ids, record)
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
        """The logits at these positions of a batch that has passed the last block."""
        if self._token_axis is None:
            return self._logits(batch.ids, batch.hidden)[:, positions]
        return self._logits(batch.ids[:, positions], batch.hidden[(*[slice(None)] * self._token_axis, positions)])

    def run_outside(self, batch: Batch) -> None:
        """Show a batch that has passed the last block to the layers outside the blocks, without computing logits."""

        def stop(*_: Any) -> None:
            raise StopForward

        head = self.model.get_output_embeddings()
        with replacing_forwards({} if head is None else {head: stop}), suppress(StopForward):
            self.logits(batch)

    def keeping_embedding(self, tokens: int) -> AbstractContextManager[None]:
        """Keep the embedding on the device for calls of `start`, if they look up more tokens than it has rows."""
        loader = self.module_loader.loader
        return loader.keeping(name for name in self._streamed_embedding if tokens > loader.tensor(name).height)

    def keeping_head(self) -> AbstractContextManager[None]:
        """Keep the head on the device for many calls of `logits`."""
        return self.module_loader.loader.keeping(self._streamed_head)

    def probe(self) -> Batch:
        """A batch of a few arbitrary tokens that `peek` can put through any block, to observe how that is wired."""
        batch = self.start(self._probe_ids())
        batch.hidden = batch.hidden.cpu()
        batch.passed = dict(self._probe_passed)
        return batch

    def probe_logits(self) -> torch.Tensor:
        """The logits of the model's own forward for the probe's tokens, on the CPU."""

        def load_and_run(index: int, *args: Any, **kwargs: Any) -> Any:
            with self.module_loader.loaded(self.blocks[index]) as block:
                return type(block).forward(block, *args, **kwargs)

        return self._forward(self._probe_ids(), load_and_run).float().cpu()

    def _call(self, index: int, batch: Batch, dtype: torch.dtype | None = None) -> tuple[torch.Tensor, Passed]:
        if index not in batch.calls:
            return batch.hidden.to(dtype or batch.hidden.dtype), {}
        hidden = batch.hidden.to(self.device, dtype or batch.hidden.dtype, copy=True)
        arguments, passed = batch.calls[index], batch.passed
        if dtype is not None:
            arguments, passed = tree_map_only(torch.Tensor, partial(_floats_to, dtype), (arguments, passed))
        arguments = self._channels.supply(index, arguments, passed, self.device)
        args = (value for place, value in arguments.items() if isinstance(place, int))
        kwargs = {place: value for place, value in arguments.items() if isinstance(place, str)}
        with efficient_attention(self.device, hidden.dtype):
            output = self.model.get_submodule(self.blocks[index])(hidden, *args, **kwargs)
        return _hidden_of(output), self._channels.collect(index, arguments, output)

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

    def _logits(self, ids: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        hidden = hidden.to(self.device)
        return self._forward(ids, lambda index, *_, **__: self._as_output(index, hidden))

    def _forward(self, ids: torch.Tensor, stand_in: Callable[..., Any]) -> torch.Tensor:
        """The logits of the model's own forward, with `stand_in(index, ...)` called in place of each block."""
        forwards = {self.model.get_submodule(name): partial(stand_in, index) for index, name in enumerate(self.blocks)}
        with replacing_forwards(forwards):
            return self.model(input_ids=ids.to(self.device), use_cache=False, return_dict=True).logits

    def _as_output(self, index: int, hidden: torch.Tensor) -> Any:
        """Hidden states in the form that this block returns them in."""
        extra = self._extra_outputs[index]
        return hidden if extra is None else (hidden, *[None] * extra)

    def _fill_outside_blocks(self) -> None:
        """The embedding and the head are read as they are needed, towers never, and everything else now."""
        names = {module: name for name, module in self.model.named_modules()}
        embedding, head = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        if isinstance(embedding, nn.Embedding):
            self.module_loader.stream_embedding(names[embedding])
            self._streamed_embedding.append(f"{names[embedding]}.weight")
        if type(head) is nn.Linear:
            self.module_loader.stream_head(names[head])
            self._streamed_head.append(f"{names[head]}.weight")
        streamed = self._streamed_embedding + self._streamed_head
        elsewhere = tuple(f"{name}." for name in (*self.blocks, *map(names.get, tower_modules(self.model))))
        for parameter in self.module_loader.skeleton.keys:
            if parameter not in streamed and not parameter.startswith(elsewhere):
                self.module_loader.fill(parameter)

    def _probe_ids(self) -> torch.Tensor:
        vocabulary = self.model.config.get_text_config().vocab_size
        return torch.linspace(vocabulary // 8, vocabulary // 2, _PROBE_TOKENS, device="cpu").long()[None]

    def _learn_and_check(self, load: LoadBlock, compared: slice) -> None:
        """Learn how the blocks are called. Then run them one by one, and compare this part of the logits."""
        self._extra_outputs: dict[int, int | None] = {}
        """How many values each block returns after its hidden states. It is None if they are not in a tuple."""
        self._channels = _SideChannels()
        self._probe_passed: Passed = {}
        self._token_axis: int | None = None
        try:
            expected = self._learn(load)[..., compared].float()
            batch = self.start(self._probe_ids())
            for index, name in enumerate(self.blocks):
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
        ids = self._probe_ids()
        order = []

        def load_and_run(index: int, *args: Any, **kwargs: Any) -> Any:
            order.append(index)
            _, arguments = _split_arguments(args, kwargs)
            with load(self.blocks[index]) as block:
                output = self._channels.learn(index, arguments, partial(type(block).forward, block, *args, **kwargs))
            self._extra_outputs[index] = None if isinstance(output, torch.Tensor) else len(output) - 1
            return output

        logits = self._forward(ids, load_and_run)
        self._channels.finish_learning()
        if not order or order != sorted(set(order)):
            raise self._refusal("it does not run each of its blocks once, in order")
        if logits.shape[:-1] != ids.shape:
            raise self._refusal("it does not give one row of logits for each token")
        return logits

    def _learn_token_axis(self, batch: Batch, expected: torch.Tensor, compared: slice) -> None:
        """Find the axis of the hidden states whose slices give slices of the logits, if there is one."""
        positions = slice(2, 7)
        for axis, size in enumerate(batch.hidden.shape):
            if size == _PROBE_TOKENS:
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


def _hidden_of(output: Any) -> torch.Tensor:
    return output if isinstance(output, torch.Tensor) else output[0]


def _floats_to(dtype: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


class _SideChannels:
    """Tracks what blocks give to later ones beside hidden states. A block returns that, or puts it in a shared dict.

    Each such value is named for the block that gives it, and for the output or the argument that carries it.
    """

    def __init__(self) -> None:
        self._reads: dict[int, dict[int | str, str]] = {}
        """For each block, the arguments that come from earlier blocks, with the names of their values."""
        self._writes: dict[int, list[int | str]] = {}
        """For each block, the dicts among its arguments that it changes."""
        self._last_reader: dict[str, int] = {}
        self._watched: list[tuple[str, Any]] = []

    def learn(self, index: int, arguments: Arguments, call: Callable[[], Any]) -> Any:
        """Make the `call` of a block that the model's own forward asks for, and note what it reads and writes."""
        names = {id(value): name for name, value in self._watched}
        self._reads[index] = {place: names[id(value)] for place, value in arguments.items() if id(value) in names}
        self._last_reader |= dict.fromkeys(self._reads[index].values(), index)
        before = {place: _tensors_in(value) for place, value in arguments.items() if isinstance(value, MutableMapping)}
        output = call()
        self._writes[index] = [
            place for place, held in before.items() if [*map(id, held)] != [*map(id, _tensors_in(arguments[place]))]
        ]
        self._watched += [(name, value) for name, value in self._given(index, arguments, output) if _tensors_in(value)]
        return output

    def finish_learning(self) -> None:
        self._watched = []

    def supply(self, index: int, arguments: Arguments, passed: Passed, device: torch.device) -> Arguments:
        """`arguments` with copies of what earlier blocks gave, so that the block changes neither original."""
        supplied = arguments | {place: type(arguments[place])(arguments[place]) for place in self._writes[index]}
        for place, name in self._reads[index].items():
            value = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, copy=True), passed[name])
            supplied[place] = type(supplied[place])(value) if isinstance(supplied[place], MutableMapping) else value
        return supplied

    def collect(self, index: int, arguments: Arguments, output: Any) -> Passed:
        """What later blocks need of one that has just run."""
        return {
            name: tree_map_only(torch.Tensor, torch.Tensor.cpu, _as_plain(value))
            for name, value in self._given(index, arguments, output)
            if name in self._last_reader
        }

    def still_needed(self, index: int, passed: Passed) -> Passed:
        """What this block, which may run again, or a later one will read."""
        return {name: value for name, value in passed.items() if self._last_reader[name] >= index}

    def _given(self, index: int, arguments: Arguments, output: Any) -> Iterator[tuple[str, Any]]:
        for number, value in enumerate(() if isinstance(output, torch.Tensor) else output[1:], 1):
            yield f"{index}.output_{number}", value
        for place in self._writes[index]:
            yield f"{index}.{place}", arguments[place]


def _as_plain(value: Any) -> Any:
    return dict(value) if isinstance(value, MutableMapping) else value


def _tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(_as_plain(value)) if isinstance(leaf, torch.Tensor)]


def runner_for(skeleton: Skeleton, device: torch.device) -> SequentialRunner:
    """A runner in the dtype that suits the device."""
    return SequentialRunner(skeleton, device, compute_dtype(device, skeleton.dtype))


def overflow_error(runner: SequentialRunner) -> ActivationOverflow:
    skeleton = runner.module_loader.skeleton
    dtype = str(skeleton.dtype).removeprefix("torch.")
    remedy = "Convert it to bfloat16." if dtype == "float16" else "Check that the model itself works."
    return ActivationOverflow(f"{skeleton.checkpoint.name} gives NaN or infinite activations in {dtype}. {remedy}")


def fp16_if_safe(skeleton: Skeleton, device: torch.device, samples: Sequence[torch.Tensor]) -> SequentialRunner:
    """A runner in fp16 if that predicts `samples` as fp32 does, with no activation near its limit. Else one in fp32."""
    exact = SequentialRunner(skeleton, device, torch.float32)
    expected, largest = _predictions(exact, samples)
    if not _FP16_HEADROOM * largest < _FP16_MAX:
        return exact
    with suppress(ModelError, CheckpointError):  # Weights or activations have overflowed.
        half = SequentialRunner(skeleton, device, torch.float16)
        actual, _ = _predictions(half, samples)
        if (expected.exp() * (expected - actual)).sum(-1).mean() <= _FP16_MAX_KL:
            return half
    return SequentialRunner(skeleton, device, torch.float32)  # The second runner has refilled the skeleton.


def _predictions(runner: SequentialRunner, samples: Sequence[torch.Tensor]) -> tuple[torch.Tensor, float]:
    """Log-probabilities at the end of each sample, and the largest activation in any block."""
    batches = [runner.start(sample[None]) for sample in samples]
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
    return torch.cat(logits).log_softmax(-1), float(largest)
