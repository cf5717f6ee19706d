"""Free memory, under made-up control groups."""

import psutil
import pytest
import torch

from workbench.models import devices

VERSION_2 = {
    "pod/memory.max": "2000",
    "pod/memory.current": "1500",
    "pod/memory.stat": "anon 1200\ninactive_file 200\nactive_file 100",
    "pod/job/memory.max": "max",
}
VERSION_1 = {
    "memory/memory.limit_in_bytes": "2000",
    "memory/memory.usage_in_bytes": "1500",
    "memory/memory.stat": "total_inactive_file 300",
}


def ram_under(monkeypatch, folder, own, files):
    for name, text in {"own": own, **files}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    monkeypatch.setattr(devices, "_CGROUPS", folder)
    monkeypatch.setattr(devices, "_OWN_CGROUPS", folder / "own")
    return devices.capacity(torch.device("cpu"))


@pytest.mark.parametrize(("own", "files"), [("0::/pod/job", VERSION_2), ("5:cpu:/x\n4:memory:/docker/x", VERSION_1)])
def test_a_containers_limit_holds_and_its_page_cache_counts_as_free(monkeypatch, tmp_path, own, files):
    ram = ram_under(monkeypatch, tmp_path, own, files)
    assert (ram.free_bytes, ram.total_bytes) == (800, 2000)


def test_without_a_limit_it_is_the_machines(monkeypatch, tmp_path):
    assert ram_under(monkeypatch, tmp_path, "0::/", {}).total_bytes == psutil.virtual_memory().total
