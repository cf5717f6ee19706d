"""Running a model one block at a time, with the arguments that its own forward gives each block."""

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
from workbench.models.weight_loader import Load, ModuleLoader

Arguments = dict[int | str, Any]
"""A block's arguments but for the hidden states, by position or by keyword."""
Passed = dict[str, Any]
"""Tensors on the CPU, alone or in plain tuples and dicts, by "<the block that gave them>.<output or argument>"."""


class Routes:
    """Which block's output goes into which argument of another. A block returns it, or leaves it in a shared dict."""

    def __init__(self) -> None:
        self._reads: dict[int, dict[int | str, str]] = {}
        self._writes: dict[int, list[int | str]] = {}
        self._last_reader: dict[str, int] = {}
        self._given: list[tuple[Any, str]] = []

    def learn(self, index: int, arguments: Arguments, call: Callable[[], Any]) -> Any:
        """Watch a block being called by the model's own forward."""
        given = {id(value): name for value, name in self._given}
        self._reads[index] = {place: given[id(value)] for place, value in arguments.items() if id(value) in given}
        self._last_reader |= dict.fromkeys(self._reads[index].values(), index)
        before = {place: _tensors(value) for place, value in arguments.items() if isinstance(value, MutableMapping)}
        output = call()
        self._writes[index] = [
            place for place, held in before.items() if list(map(id, held)) != list(map(id, _tensors(arguments[place])))
        ]
        self._given += [(value, name) for name, value in self._products(index, arguments, output) if _tensors(value)]
        return output

    def settle(self) -> None:
        """Let go of the tensors that were watched."""
        self._given = []

    def supply(self, index: int, arguments: Arguments, passed: Passed, device: torch.device) -> Arguments:
        """`arguments` with what earlier blocks gave. The block may change these without changing either."""
        found = arguments | {place: type(arguments[place])(arguments[place]) for place in self._writes[index]}
        for place, name in self._reads[index].items():
            value = tree_map_only(torch.Tensor, partial(torch.Tensor.to, device=device, copy=True), passed[name])
            found[place] = type(found[place])(value) if isinstance(found[place], MutableMapping) else value
        return found

    def collect(self, index: int, arguments: Arguments, output: Any) -> Passed:
        """What later blocks need of one that has just run."""
        wanted = (
            (name, value) for name, value in self._products(index, arguments, output) if name in self._last_reader
        )
        return {name: tree_map_only(torch.Tensor, torch.Tensor.cpu, _plain(value)) for name, value in wanted}

    def still_needed(self, index: int, passed: Passed) -> Passed:
        """By this block, which may run again, or by a later one."""
        return {name: value for name, value in passed.items() if self._last_reader[name] >= index}

    def _products(self, index: int, arguments: Arguments, output: Any) -> list[tuple[str, Any]]:
        returned = () if isinstance(output, torch.Tensor) else output[1:]
        found = [(f"{index}.output_{number}", value) for number, value in enumerate(returned, 1)]
        return found + [(f"{index}.{place}", arguments[place]) for place in self._writes[index]]


def _plain(value: Any) -> Any:
    return dict(value) if isinstance(value, MutableMapping) else value


def _tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(_plain(value)) if isinstance(leaf, torch.Tensor)]


PROBE_TOKENS = 12
_PROBED_LOGITS = 256
_LARGEST_FP16 = torch.finfo(torch.float16).max
_Forward = Callable[..., Any]


class _Reached(Exception):
    """Ends a forward pass that has given what we wanted."""


@dataclass
class Batch:
    """Token rows on their way through the blocks. `hidden` may be on the device or on the CPU."""

    ids: torch.Tensor
    hidden: torch.Tensor
    calls: dict[int, Arguments]
    """Each block's other arguments, as far as the ids decide them. A block that text skips has none."""
    passed: Passed = field(default_factory=dict)
    """What blocks gave for later ones. This and `hidden` are all that changes on the way."""


class SequentialRunner:
    """Checks on construction that going block by block gives the model's own logits."""

    def __init__(self, skeleton: Skeleton, device: torch.device, dtype: torch.dtype) -> None:
        self.model, self.device = skeleton.model, device
        self.blocks = find_blocks(self.model)
        self.module_loader = ModuleLoader(skeleton, device, dtype)
        self.table: list[str] = []
        self.head: list[str] = []
        """The weights outside the blocks that are read as they are needed, where the model has such."""
        self._fill_outside_blocks()
        try:
            # A few of the weights show the wiring as well as all of them, unless they overflow or give no signal.
            with self.module_loader.abridged(_PROBED_LOGITS) as load:
                self._check(load, slice(_PROBED_LOGITS))
        except ModelError:
            with self.keeping_head():
                self._check(self.module_loader.loaded, slice(None))

    @property
    def splits_by_row(self) -> bool:
        """Whether some of a batch's rows can go on by themselves, from a slice of its hidden states."""
        return self._token_axis == 1 and not self._probe_passed

    def start(self, ids: torch.Tensor) -> Batch:
        """Rows of tokens as they enter the first block, on the device."""
        batch = Batch(ids, torch.empty(0), {})

        def record(index: int, *args: Any, **kwargs: Any) -> Any:
            hidden, arguments = _parted(args, kwargs)
            if not batch.calls:
                batch.hidden = hidden
            batch.calls[index] = arguments
            if index == max(self._rest_of_output):
                raise _Reached
            return self._as_output(index, hidden)

        with suppress(_Reached):
            self._forward(ids, record)
        return batch

    def probe(self) -> Batch:
        """A few arbitrary tokens that `peek` can put through any block, for observing how that is wired."""
        batch = self.start(self._probe_ids())
        batch.hidden, batch.passed = batch.hidden.cpu(), dict(self._probe_passed)
        return batch

    def probe_logits(self) -> torch.Tensor:
        """Those of the model's own forward, on the CPU."""

        def load_and_run(index: int, *args: Any, **kwargs: Any) -> Any:
            with self.module_loader.loaded(self.blocks[index]) as block:
                return type(block).forward(block, *args, **kwargs)

        return self._forward(self._probe_ids(), load_and_run).logits.float().cpu()

    def keeping_head(self) -> AbstractContextManager[None]:
        """For many calls of `logits`."""
        return self.module_loader.loader.keeping(self.head)

    def keeping_embedding(self, tokens: int) -> AbstractContextManager[None]:
        """For calls of `start` with so many tokens in all. Fewer than the table has rows are looked up one by one."""
        loader = self.module_loader.loader
        return loader.keeping(name for name in self.table if tokens > loader.tensor(name).height)

    def run(self, index: int, batch: Batch) -> torch.Tensor:
        """The hidden states after a loaded block, on the CPU. What else it gives goes into `batch.passed`.

        Blocks run in order, each as often as needed until the caller makes its result `batch.hidden`.
        """
        return self.run_on_device(index, batch).cpu()

    def run_on_device(self, index: int, batch: Batch) -> torch.Tensor:
        with self._within_own_range(index):
            hidden, given = self._call(index, batch, None)
        batch.passed = self._routes.still_needed(index, batch.passed) | given
        return hidden

    def peek(self, index: int, batch: Batch, dtype: torch.dtype | None = None) -> torch.Tensor:
        """`run` without a change to the batch. `dtype` is that of the block, if it is not the usual one."""
        return self._call(index, batch, dtype)[0].cpu()

    def output(self, index: int, batch: Batch) -> torch.Tensor:
        """`peek` that leaves its result on the device."""
        return self._call(index, batch, None)[0]

    def logits(self, batch: Batch, positions: slice = slice(None)) -> torch.Tensor:
        """From a batch that has passed the last block."""
        if self._token_axis is None:
            return self._logits(batch.ids, batch.hidden)[:, positions]
        return self._logits(batch.ids[:, positions], batch.hidden[(*[slice(None)] * self._token_axis, positions)])

    def run_outside(self, batch: Batch) -> None:
        """Show a batch that has passed the last block to the layers outside the blocks, without computing logits."""

        def stop(*_: Any) -> None:
            raise _Reached

        head = self.model.get_output_embeddings()
        with _replaced([] if head is None else [(head, stop)]), suppress(_Reached):
            self.logits(batch)

    @contextmanager
    def _within_own_range(self, index: int) -> Iterator[None]:
        """A CPU runs a float16 model in fp32, which would hide an overflow that every reader meets."""

        def check(_: nn.Module, args: tuple[Any, ...], output: Any) -> None:
            for values in (*args[:1], _hidden(output)):
                if values.numel() and max(abs(float(end)) for end in values.detach().aminmax()) > _LARGEST_FP16:
                    raise overflow_error(self)

        with ExitStack() as hooks:
            if self.module_loader.skeleton.dtype == torch.float16 != self.module_loader.dtype:
                block = self.model.get_submodule(self.blocks[index])
                for module in (block, *filter(is_layer, block.modules())):
                    hooks.enter_context(module.register_forward_hook(check))
            yield

    def _call(self, index: int, batch: Batch, dtype: torch.dtype | None) -> tuple[torch.Tensor, Passed]:
        if index not in batch.calls:
            return batch.hidden.to(dtype or batch.hidden.dtype), {}
        hidden = batch.hidden.to(self.device, dtype or batch.hidden.dtype, copy=True)
        arguments, passed = batch.calls[index], batch.passed
        if dtype is not None:
            cast = partial(torch.utils._pytree.tree_map_only, torch.Tensor, partial(_floats_to, dtype))
            arguments, passed = cast((arguments, passed))
        arguments = self._routes.supply(index, arguments, passed, self.device)
        args = (value for place, value in arguments.items() if isinstance(place, int))
        kwargs = {place: value for place, value in arguments.items() if isinstance(place, str)}
        with efficient_attention(self.device, hidden.dtype):
            output = self.model.get_submodule(self.blocks[index])(hidden, *args, **kwargs)
        return _hidden(output), self._routes.collect(index, arguments, output)

    def _logits(self, ids: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        hidden = hidden.to(self.device)
        return self._forward(ids, lambda index, *_, **__: self._as_output(index, hidden)).logits

    def _forward(self, ids: torch.Tensor, stand_in: _Forward) -> Any:
        """The model's own forward, with `stand_in(index, ...)` called in place of each block."""
        blocks = [(self.model.get_submodule(name), partial(stand_in, index)) for index, name in enumerate(self.blocks)]
        with _replaced(blocks):
            return self.model(input_ids=ids.to(self.device), use_cache=False, return_dict=True)

    def _as_output(self, index: int, hidden: torch.Tensor) -> Any:
        rest = self._rest_of_output[index]
        return hidden if rest is None else (hidden, *rest)

    def _fill_outside_blocks(self) -> None:
        names = {module: name for name, module in self.model.named_modules()}
        table, head = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        if isinstance(table, nn.Embedding):
            self.module_loader.stream_embedding(names[table])
            self.table.append(f"{names[table]}.weight")
        if type(head) is nn.Linear:
            self.module_loader.stream_head(names[head])
            self.head.append(f"{names[head]}.weight")
        elsewhere = tuple(f"{name}." for name in (*self.blocks, *map(names.get, tower_modules(self.model))))
        for parameter in self.module_loader.skeleton.keys:
            if parameter not in self.table + self.head and not parameter.startswith(elsewhere):
                self.module_loader.fill(parameter)

    def _probe_ids(self) -> torch.Tensor:
        vocabulary = self.model.config.get_text_config().vocab_size
        return torch.linspace(vocabulary // 8, vocabulary // 2, PROBE_TOKENS, device="cpu").long()[None]

    def _check(self, load: Load, tokens: slice) -> None:
        """Learn how the blocks are called, and compare the logits of these `tokens` of the vocabulary."""
        self._rest_of_output: dict[int, tuple[None, ...] | None] = {}
        self._routes = Routes()
        self._probe_passed: Passed = {}
        self._token_axis: int | None = None
        try:
            wanted = self._learn(load)[..., tokens].float()
            batch = self.start(self._probe_ids())
            for index, name in enumerate(self.blocks):
                with load(name):
                    batch.hidden = self.run_on_device(index, batch)
                self._probe_passed |= batch.passed
            if not (_same(self.logits(batch)[..., tokens], wanted) and (tokens.stop is None or wanted.any())):
                raise self._refusal("doing so does not give its own logits")
            self._find_token_axis(batch, wanted, tokens)
        except (WorkbenchError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # The model's code may fail in any way at being taken apart.
            raise self._refusal(f"{type(error).__name__}: {error}") from error

    def _learn(self, load: Load) -> torch.Tensor:
        """Watch the model's own forward, and return its logits."""
        ids, order = self._probe_ids(), []

        def load_and_run(index: int, *args: Any, **kwargs: Any) -> Any:
            order.append(index)
            with load(self.blocks[index]) as block:
                call = partial(type(block).forward, block, *args, **kwargs)
                output = self._routes.learn(index, _parted(args, kwargs)[1], call)
            self._rest_of_output[index] = None if isinstance(output, torch.Tensor) else (None,) * (len(output) - 1)
            return output

        logits = self._forward(ids, load_and_run).logits
        self._routes.settle()
        if not order or order != sorted(set(order)):
            raise self._refusal("it does not run each of its blocks once, in order")
        if logits.shape[:-1] != ids.shape:
            raise self._refusal("it does not give one row of logits for each token")
        return logits

    def _find_token_axis(self, batch: Batch, wanted: torch.Tensor, tokens: slice) -> None:
        """The axis of the hidden states whose slices give slices of the logits, if there is one."""
        part = slice(2, 7)
        for self._token_axis in (axis for axis, size in enumerate(batch.hidden.shape) if size == PROBE_TOKENS):
            with suppress(RuntimeError, ValueError, IndexError):
                # Products of another size round differently in 16 bits; a wrong axis is far further off.
                if _same(self.logits(batch, part)[..., tokens], wanted[:, part], 0.05):
                    return
        self._token_axis = None

    def _refusal(self, reason: str) -> ModelError:
        return ModelError(
            f"{type(self.model).__name__} cannot be run one block at a time ({reason}). "
            "Recipes that need no data still work on it, with evaluate=False."
        )


def _parted(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[torch.Tensor, Arguments]:
    arguments: Arguments = dict([*enumerate(args), *kwargs.items()])
    return arguments.pop(0 if args else "hidden_states"), arguments


def _same(found: torch.Tensor, wanted: torch.Tensor, tolerance: float = 1e-3) -> bool:
    return found.shape == wanted.shape and bool((found.float() - wanted).norm() <= tolerance * wanted.norm())


def _hidden(output: Any) -> torch.Tensor:
    return output if isinstance(output, torch.Tensor) else output[0]


def _floats_to(dtype: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


@contextmanager
def _replaced(forwards: Sequence[tuple[nn.Module, _Forward]]) -> Iterator[None]:
    before = [(module, vars(module).get("forward")) for module, _ in forwards]
    for module, forward in forwards:
        module.forward = forward
    try:
        yield
    finally:
        for module, earlier in before:
            if earlier is None:
                del module.forward
            else:
                module.forward = earlier


def overflow_error(runner: SequentialRunner) -> ActivationOverflow:
    name, dtype = (
        runner.module_loader.skeleton.checkpoint.name,
        str(runner.module_loader.skeleton.dtype).removeprefix("torch."),
    )
    remedy = "Convert it to bfloat16." if dtype == "float16" else "Check that the model itself works."
    return ActivationOverflow(f"{name} gives NaN or infinite activations in {dtype}. {remedy}")


def runner_for(skeleton: Skeleton, device: torch.device) -> SequentialRunner:
    return SequentialRunner(skeleton, device, compute_dtype(device, skeleton.dtype))


_HEADROOM = 4
"""A model's largest activations hardly depend on the text."""
_MOST_KL = 1e-3
"""About what bf16 itself adds."""
_COMPARED_TOKENS = 64


def fp16_if_safe(skeleton: Skeleton, device: torch.device, rows: Sequence[torch.Tensor]) -> SequentialRunner:
    """In fp16 if on `rows` no activation comes near its limit and the predictions are fp32's; else in fp32."""
    wanted, largest = _predictions(exact := SequentialRunner(skeleton, device, torch.float32), rows)
    if not _HEADROOM * largest < torch.finfo(torch.float16).max:
        return exact
    with suppress(ModelError, CheckpointError):  # Weights or activations have overflowed.
        found, _ = _predictions(runner := SequentialRunner(skeleton, device, torch.float16), rows)
        if (wanted.exp() * (wanted - found)).sum(-1).mean() <= _MOST_KL:
            return runner
    return SequentialRunner(skeleton, device, torch.float32)


def _predictions(runner: SequentialRunner, rows: Sequence[torch.Tensor]) -> tuple[torch.Tensor, float]:
    """Log-probabilities at the end of each row, and the greatest magnitude that a block's modules take or give."""
    batches, largest = [runner.start(row[None]) for row in rows], torch.zeros((), device=runner.device)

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
        logits = [runner.logits(batch, slice(-_COMPARED_TOKENS, None))[0].float() for batch in batches]
    return torch.cat(logits).log_softmax(-1), float(largest)
