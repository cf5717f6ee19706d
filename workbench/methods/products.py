"""Matrix products on a device's 16-bit units, with sums in fp32."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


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
