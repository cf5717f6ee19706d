"""The sizes that a run's memory and time follow from."""

from dataclasses import dataclass

import torch

from workbench.engine.options import Options
from workbench.engine.planning.slabs import batch_size, slab_height
from workbench.engine.planning.steps import LayerPlan, Steps, fused_siblings
from workbench.engine.planning.survey import Survey
from workbench.models.attention import holds_scores
from workbench.models.devices import compute_dtype, is_before_ampere

BACKWARD_TOKENS, BACKWARD_BATCH_TOKENS = 8192, 512
"""How many tokens the backward pass of effort="best" takes in all, and at once."""
LOGITS_AT_ONCE = 1 << 23
_SOLVER_PASSES = {"gptq": 2, "sparsegpt": 7, "refit": 25, "admm": 70, "joint": 120}


@dataclass(frozen=True)
class Group:
    """Layers that are solved together."""

    rows: int
    columns: int
    weights_in_hand: int
    has_hessian: bool
    own_hessian: bool
    """False for all but the first of the experts that read a block's hidden states."""
    solvers: int
    solver_passes: float
    """Their arithmetic, in products of the weights with the Hessian."""
    together: int
    """How many such groups are solved at once."""
    stride: int
    """Its Hessian counts one token in so many."""
    aims: bool
    coupled_rows: int
    tuning_rows: int
    """The calibration rows that AutoRound takes through its block, over all steps."""
    runs_twice: bool
    """Its block runs again once it is finished, for static scales."""


@dataclass(frozen=True)
class Workload:
    groups: list[list[Group]]
    """By block, and last those outside the blocks."""
    blocks: int
    block_weights: int
    """Of the largest."""
    width: int
    widest: int
    vocabulary: int
    itemsize: int
    """Of the dtype that forward passes run in."""
    tries_fp16: bool
    """Whether they run in fp16 instead, if a check at the start of the run finds that safe. Gradients would vanish."""
    score_heads: int
    """The heads of an attention that holds a score for each pair of tokens, or 0 if it does not."""
    tokens: int
    """This rank's share of the calibration."""
    batch: int
    held_out: int
    row_tokens: int
    """Of an average calibration row."""
    longest_row: int
    """Of the calibration rows."""
    longest_held_out: int
    rereads_rows: bool
    """Whether the rows pass through a block more than once, so that its inputs are held beside its outputs."""


def workload(
    survey: Survey,
    steps: Steps,
    options: Options,
    tokens: int,
    row_tokens: int,
    batch: int,
    held_out: int,
    longest: tuple[int, int],
) -> Workload:
    """`longest` are the tokens of the longest calibration row, and of the longest held-out one."""
    config = survey.skeleton.model.config.get_text_config()
    by_block: dict[int | None, list[Group]] = {index: [] for index in (*range(len(survey.blocks)), None)}
    shared: set[int | None] = set()
    for siblings in fused_siblings(steps.active):
        layer = siblings[0].layer
        reads_hidden = layer.role == "expert" and layer.columns == config.hidden_size
        by_block[layer.block].append(_group(siblings, steps, options, tokens, reads_hidden and layer.block in shared))
        shared |= {layer.block} if reads_hidden else set()
    tokens = -(-tokens // options.ranks)
    is_forward_only = steps.needs_data and not steps.follows_original and not any(x.couples for x in steps.active)
    return Workload(
        groups=list(by_block.values()),
        blocks=len(survey.blocks),
        block_weights=survey.block_weights,
        width=config.hidden_size,
        widest=max((layer.columns for layer in survey.layers if layer.block is not None), default=config.hidden_size),
        vocabulary=config.vocab_size,
        itemsize=compute_dtype(options.device, survey.skeleton.dtype).itemsize,
        tries_fp16=survey.skeleton.dtype == torch.bfloat16 and is_before_ampere(options.device) and is_forward_only,
        score_heads=getattr(config, "num_attention_heads", 0) * holds_scores(survey.skeleton.model, options.device),
        tokens=tokens,
        batch=min(max(batch, longest[0]), tokens),
        longest_row=longest[0],
        longest_held_out=longest[1],
        held_out=held_out,
        row_tokens=row_tokens,
        rereads_rows=steps.in_sequence or steps.follows_original or steps.calibrates_twice(steps.active),
    )


def _group(siblings: list[LayerPlan], steps: Steps, options: Options, tokens: int, shares_hessian: bool) -> Group:
    first = siblings[0]
    rows, columns = sum(plan.layer.rows for plan in siblings), first.layer.columns
    height = slab_height(siblings, steps, options.device)
    in_hand = columns * (rows if height is None else min(height, max(plan.layer.rows for plan in siblings)))
    has_hessian = first.needs_statistics and bool(first.reader)
    passes = [_SOLVER_PASSES[method] for method in first.methods if method in _SOLVER_PASSES]
    tuner = first.quantization.tuner if first.quantization else None
    static = bool(first.quantization and first.quantization.calibrates_activations)
    runs_twice = static and bool(first.smoothings or first.prunings)
    return Group(
        rows=rows,
        columns=columns,
        weights_in_hand=in_hand,
        has_hessian=has_hessian,
        own_hessian=has_hessian and not shares_hessian,
        solvers=len(passes),
        solver_passes=sum(passes),
        together=batch_size(siblings, options.device),
        stride=first.token_stride(tokens * options.ranks),
        aims=first.aims,
        coupled_rows=rows * first.couples,
        tuning_rows=tuner.iters * tuner.batch_size if tuner else 0,
        runs_twice=runs_twice,
    )
