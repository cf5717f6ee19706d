import pytest
import torch

from tests.runs import run, weights_of
from tests.tiny import tiny_checkpoint
from workbench.models import weight_loader
from workbench.models.source import open_model
from workbench.models.weight_loader import WeightLoader
from workbench.storage.writer import Background


def test_blocks_that_were_read_ahead_give_the_same_bytes(tmp_path, monkeypatch):
    source = tiny_checkpoint(tmp_path / "source", dtype=torch.bfloat16)
    plain = run(source, "w4a16", tmp_path / "plain")
    taken, read = [], WeightLoader.read

    def noting(self, parameter, *args):
        was_waiting = parameter in self._prefetched
        values = read(self, parameter, *args)
        if was_waiting and parameter not in self._prefetched:
            taken.append(parameter)
        return values

    monkeypatch.setattr(weight_loader, "_has_pinned_memory", lambda device: True)
    monkeypatch.setattr(weight_loader, "_pinned", lambda stored, device: stored.read().clone())
    monkeypatch.setattr(WeightLoader, "read", noting)
    assert weights_of(run(source, "w4a16", tmp_path / "ahead").folder) == weights_of(plain.folder)
    assert len(taken) == 9 and all(name.startswith("model.layers.1.") for name in taken)


def test_a_jobs_error_comes_out_in_the_caller():
    done = []
    with pytest.raises(ZeroDivisionError), Background() as background:
        for number in range(5):
            background.do(done.append, number)
        background.do(divmod, 1, 0)
    assert done == [0, 1, 2, 3, 4]


@pytest.mark.gpu
def test_a_block_reaches_the_gpu_through_pinned_memory(tmp_path):
    skeleton, name = open_model(tiny_checkpoint(tmp_path)), "model.layers.1.mlp.up_proj.weight"
    loader = WeightLoader(skeleton, torch.device("cuda", 0))
    with loader.prefetching(["model.layers.1"]):
        pass
    assert loader._prefetched[name].is_pinned()
    assert torch.equal(loader.read(name, torch.float32).cpu(), skeleton.tensor(name).read())
