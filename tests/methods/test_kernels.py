"""Every fused loop against its plain form. Without a GPU, Triton's is interpreted, and compiled for two GPUs."""

import os
import subprocess
import sys
from dataclasses import asdict, replace
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch
from torch.utils._pytree import tree_map_only

from workbench.methods import gptq, hessian, scales
from workbench.methods.grid import Grid, Scales, round_to_grid
from workbench.methods.kernels import choice, columns

CPU = torch.device("cpu")
GRIDS = [Grid(2), Grid(8, symmetric=False), *(Grid(bits, floating=True) for bits in (4, 6, 8))]
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="Triton has no build for this system")


@pytest.fixture
def on_cpu():
    """Not imported above, since a machine that runs only the GPU tests need not have numba."""
    return import_module("workbench.methods.kernels.on_cpu")


def mismatches(form, device, grid, width=32, rows=700):
    """On ordinary numbers, and on views with gaps between their matrices, as GPTQ passes them."""
    results = []
    for function in (form, columns.round_columns_):
        generator = torch.Generator().manual_seed(0)
        W, pull = torch.randn(2, 150, rows, generator=generator), torch.randn(2, 150, 150, generator=generator) / width
        steps = (torch.rand(2, 4, rows, generator=generator) + 2) / grid.high
        tiles = torch.randint(4, (2, 150), generator=generator)
        W, pull, steps, tiles = (tensor.to(device) for tensor in (W, pull, steps, tiles))
        points = None if grid.symmetric else torch.full_like(steps, 3)
        whole, span = columns.Columns(grid, steps, points, tiles, W < -1, torch.zeros_like(W)), slice(9, 9 + width)
        function(W[:, span], pull[:, span, span], whole.part(span), False)
        results.append(torch.stack([W, whole.rounded]))
    return float(((results[0] - results[1]).abs() > 1e-4).float().mean())


def stacks_on(device, width=40):
    generator = torch.Generator().manual_seed(0)
    inputs, weights = torch.randn(2, 200, width, generator=generator), torch.randn(2, 6, width, generator=generator)
    grid = Grid(4, symmetric=False, tile=(1, 8))
    return [
        gptq.Stack([W], [scales.find_scales(W, grid)], [W < -1], hessian.factorise(H, 0.01, gptq.activation_order(H)))
        for H, W in zip((inputs.mT @ inputs).to(device), weights.to(device), strict=True)
    ]


def solved(device):
    """A batch of two, and a matrix whose outputs are coupled."""
    stacks = stacks_on(device)
    coupled = replace(stacks[0], fishers=[[1 + torch.eye(3, device=device)] * 2])
    return torch.stack([found for (found,) in gptq.gptq(stacks, 1) + gptq.gptq([coupled], 0)]).cpu()


def test_a_batch_gives_what_its_matrices_give_alone():
    stacks = stacks_on(CPU, width=200)
    for stack, (together,) in zip(stacks, gptq.gptq(stacks, 2), strict=True):
        assert (together != gptq.gptq([stack], 2)[0][0]).float().mean() < 0.02


def test_the_plain_sweep_never_reads_a_value_on_the_host():
    """The meta device has none to read."""
    stacks = tree_map_only(torch.Tensor, lambda x: x.to("meta"), [asdict(stack) for stack in stacks_on(CPU)])
    grid = Grid(**stacks[0]["scales"][0]["grid"])
    for stack in stacks:
        stack["scales"] = [Scales(**stack["scales"][0] | {"grid": grid})]
        stack["factor"] = hessian.Factor(**stack["factor"])
    assert gptq.gptq([gptq.Stack(**stack) for stack in stacks], 1)[1][0].shape == (6, 40)


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("width", [32, 5])
def test_the_fused_sweep_on_a_cpu(on_cpu, grid, width):
    assert choice.kernel_for(CPU) == choice.Kernel(on_cpu.round_columns_)
    assert mismatches(on_cpu.round_columns_, CPU, grid, width) < 2e-3


def test_threads_share_out_the_rows(on_cpu, monkeypatch):
    monkeypatch.setattr(on_cpu, "_WORK_FOR_A_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert choice.agrees(on_cpu.round_columns_, CPU)


@pytest.mark.parametrize("grid", [Grid(4, tile=(1, 32), signed=True), Grid(3, symmetric=False), Grid(8, tile=(1, 48))])
def test_the_fused_search_is_as_good_as_the_plain_one(monkeypatch, grid):
    generator = torch.Generator().manual_seed(0)
    weight, importance = torch.randn(40, 128, generator=generator), torch.rand(128, generator=generator) ** 4

    def loss():
        found = scales.find_scales(weight, grid, scales.search_for(None, None, grid, True), importance)
        return float(((round_to_grid(weight, found) - weight).square() * importance).sum())

    fused = loss()
    monkeypatch.setattr(scales, "fused_search", lambda device: None)
    assert fused == pytest.approx(loss(), rel=1e-4)


def forgets_zeros(targets, pull, given, revisit):
    free = columns.Columns(given.grid, given.steps, given.zero_points, given.tiles, None, given.rounded)
    columns.round_columns_(targets, pull, free, revisit)


def will_not_compile(*_):
    raise RuntimeError("no compiler\nand a long log")


@pytest.mark.parametrize(
    ("form", "fault"),
    [(forgets_zeros, "its results differ from torch's"), (will_not_compile, "RuntimeError: no compiler")],
)
def test_a_faulty_kernel_steps_aside(on_cpu, monkeypatch, form, fault):
    monkeypatch.setattr(on_cpu, "round_columns_", form)
    assert choice.kernel_for.__wrapped__(CPU) == choice.Kernel(columns.round_columns_, fault)


def test_other_devices_get_plain_torch():
    assert choice.kernel_for(torch.device("mps")) == choice.Kernel(columns.round_columns_)


@pytest.mark.slow
@needs_triton
def test_triton_in_its_interpreter(pytestconfig):
    script = """if True:
        from tests.methods.test_kernels import *
        from workbench.methods.kernels import on_gpu
        on_gpu.ROWS = 64  # The interpreter takes its time for each program.
        assert choice.agrees(on_gpu.round_columns_, CPU)
        assert max(mismatches(on_gpu.round_columns_, CPU, grid, 5, 70) for grid in GRIDS) < 2e-3
        wanted, kernel = solved(CPU), choice.Kernel(on_gpu.round_columns_, width=on_gpu.WIDTH)
        choice.kernel_for = lambda device: kernel
        assert (solved(CPU) != wanted).float().mean() < 0.02
    """
    environment = {**os.environ, "TRITON_INTERPRET": "1"}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, cwd=pytestconfig.rootpath, capture_output=True, check=False
    )
    assert done.returncode == 0, done.stderr.decode()


@needs_triton
@pytest.mark.parametrize("capability", [75, 90])
def test_triton_compiles(monkeypatch, tmp_path, capability):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import mangle_type

    from workbench.methods.kernels import on_gpu

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    arguments = on_gpu.arguments(*choice.trial(Grid(4), False, CPU), False)
    constants = {name: value for name, value in arguments.items() if name.isupper()}
    types = {
        name: "constexpr" if name in constants else mangle_type(arguments[name]) for name in on_gpu.sweep.arg_names
    }
    source = triton.compiler.ASTSource(on_gpu.sweep, types, constants)
    compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=on_gpu.OPTIONS)
    assert compiled.asm["cubin"] and f".target sm_{capability}" in compiled.asm["ptx"]
    assert "0f4B400000" in compiled.asm["ptx"], "the sum that rounds was optimised away"


@pytest.mark.gpu
@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("width", [128, 5])
def test_triton_on_a_gpu(grid, width):
    device = torch.device("cuda", 0)
    kernel = choice.kernel_for(device)
    assert kernel.fault is None and kernel.round_columns_ is not columns.round_columns_
    assert mismatches(kernel.round_columns_, device, grid, width) < 2e-3


@pytest.mark.gpu
def test_a_gpu_solves_as_the_cpu_does_and_never_waits_for_the_host():
    device = torch.device("cuda", 0)
    assert (solved(device) != solved(CPU)).float().mean() < 0.05
    stacks = stacks_on(device, width=200)
    torch.cuda.set_sync_debug_mode("error")
    try:
        gptq.gptq(stacks, 2)
    finally:
        torch.cuda.set_sync_debug_mode("default")
