"""Matrix products on a device's 16-bit units, with sums in fp32."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch


def as_factor(values: torch.Tensor) -> torch.Tensor:
    """For `add_product_`. CUDA multiplies 16-bit numbers as they are into fp32 sums, at twice the pace of TF32."""
    is_half = values.is_cuda and values.dtype.itemsize == 2
    return values if is_half and sums_in_fp32(values.device, values.dtype) else values.float()


@cache
def sums_in_fp32(device: torch.device, dtype: torch.dtype) -> bool:
    """Like a fused kernel, that product must first give what the plain one gives, on part of a larger sum."""
    factors = (torch.arange(64 * 48, device=device) % 7).view(64, 48)
    found, wanted = torch.full((2, 48, 48), 0.25, device=device)
    try:
        for total, X in ((found, factors.to(dtype)), (wanted, factors.float())):
            add_product_(total[:16, 16:], X[:, :16].T, X[:, 16:])
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:  # Not every GPU has it for every dtype.
        return False
    return found.equal(wanted)


def add_product_(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    """`total` is fp32."""
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    else:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)


@contextmanager
def rough_products(device: torch.device, dtype: torch.dtype = torch.bfloat16) -> Iterator[None]:
    """Within this, fp32 factors may be rounded to the precision of `dtype`. Those that came from it stay exact."""
    backends = {("cpu", torch.bfloat16): (torch.backends.mkldnn, "bf16")}
    backends |= {("cuda", half): (torch.backends.cuda, "tf32") for half in (torch.bfloat16, torch.float16)}
    if (device.type, dtype) not in backends:
        yield
        return
    backend, precision = backends[device.type, dtype]
    before, backend.matmul.fp32_precision = backend.matmul.fp32_precision, precision
    try:
        yield
    finally:
        backend.matmul.fp32_precision = before
