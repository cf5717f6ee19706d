"""What makes two runs the same run."""

from workbench.engine.distributed import ProcessGroup
from workbench.errors import RankError
from workbench.models.devices import compute_dtype
from workbench.planning.plan import Plan
from workbench.storage.cache import digest, digest_of_values, library_versions, weights_identity


def fingerprint(plan: Plan, world: ProcessGroup, in_files: bool) -> str:
    """Of everything that decides the output's bytes. `in_files` says that the weights are those of their folder."""
    weights, device = weights_identity(plan.skeleton.checkpoint, in_files), plan.options.device
    arithmetic = [device.type, compute_dtype(device, plan.skeleton.dtype), world.size, library_versions()]
    arithmetic += ["fp16 if safe"] * plan.work.tries_fp16
    return digest([_work(plan), weights, arithmetic])


def require_same_work(plan: Plan, world: ProcessGroup) -> None:
    if world.size == 1:
        return
    own = {**_work(plan), "model": digest_of_values(plan.skeleton.checkpoint.tensors, whole=False)}
    first, *others = world.all_gather({what: digest(value) for what, value in own.items()})
    for rank, other in enumerate(others, start=1):
        if differing := [what for what in first if first[what] != other[what]]:
            raise RankError(
                f"Rank {rank} differs from rank 0 in its {' and '.join(differing)}. Give every rank the same call and "
                "the same files, or pass distributed=False for separate runs."
            )


def _work(plan: Plan) -> dict[str, object]:
    config = {key: value for key, value in plan.output.config.items() if key != "_name_or_path"}
    return {
        "recipe": [plan.recipe.to_yaml(), plan.options.descent],
        "data": [plan.data and plan.data.fingerprint, plan.options.data.batch_size],
        "output": [config, plan.output.specs, plan.options.max_shard_size],
    }
