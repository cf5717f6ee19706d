from concurrent.futures import ThreadPoolExecutor

import torch

import workbench as wb
from tests.tiny import tiny_checkpoint


def test_opening_models_in_several_threads_leaves_torchs_default_dtype(tmp_path):
    source = tiny_checkpoint(tmp_path, dtype=torch.bfloat16, num_hidden_layers=12)
    wb.inspect(source)
    try:
        for _ in range(5):
            with ThreadPoolExecutor(3) as pool:
                list(pool.map(wb.inspect, [source] * 3))
            assert torch.get_default_dtype() == torch.float32
    finally:
        torch.set_default_dtype(torch.float32)
