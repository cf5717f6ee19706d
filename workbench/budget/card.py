"""The size that a card's memory leaves for a model's weights, beside the cache and the runtime's overhead."""

from workbench.budget.search_space import SearchSpace
from workbench.errors import BudgetError, WorkbenchError
from workbench.planning.runtimes import PRESETS, TITLES
from workbench.planning.served_model import loaded_bytes
from workbench.planning.serving_memory import (
    ServingMemory,
    checked_cache_type,
    checked_count,
    parse_memory,
    usual_context,
)
from workbench.units import counted, format_size


def size_within(space: SearchSpace, memory: int | str, context: int | None, kv_cache_dtype: str | None) -> int:
    """The largest files with which one sequence of `context` tokens fits. Raises BudgetError if no fit is so small."""
    skeleton, runtime = space.info.skeleton, space.runtime
    memory = parse_memory(memory)
    context = checked_count(context, "context", 32768) or usual_context(skeleton)
    if runtime in ("transformers", "workbench"):
        raise WorkbenchError(
            f"{TITLES[runtime]} expands packed weights, so no recipe changes the memory that they take there. Give a "
            "size for the files, or fit for runtime='vllm' or 'llama.cpp'."
        )
    needs = ServingMemory.of(skeleton, runtime, checked_cache_type(kv_cache_dtype, runtime))
    unloaded = _unloaded_bytes(space)
    size = needs.room(memory, context) - needs.cache.bytes_at(context) + unloaded
    if size >= space.smallest:
        return size

    weights = space.smallest - unloaded
    longest = needs.longest_context(weights, memory)
    remedy = f"A context of up to {counted(longest, 'token')} would fit." if longest else "Use more memory."
    raise BudgetError(
        f"{skeleton.checkpoint.name} cannot be served in {format_size(memory)} by {TITLES[runtime]} with a context of "
        f"{counted(context, 'token')}. Its smallest weights take {format_size(weights)} and the cache "
        f"{format_size(needs.cache.bytes_at(context))}, which with the overhead is about "
        f"{format_size(needs.needed_bytes(weights, context))}. {remedy}",
        space.smallest,
    )


def _unloaded_bytes(space: SearchSpace) -> int:
    """What every fit's files hold but a server does not: the layers that it skips, and half of float32 tensors."""
    if space.runtime in PRESETS:
        return 0
    skeleton = space.info.skeleton
    groups = (group for configuration in space.configurations for group in configuration.groups)
    changing = {f"{layer.key}.weight" for group in groups for layer in group.layers}
    fixed = {key: x for key, x in skeleton.weights.items() if key not in changing and key not in skeleton.ties}
    return sum(x.nbytes for x in fixed.values()) - sum(loaded_bytes(skeleton, fixed, space.runtime).values())
