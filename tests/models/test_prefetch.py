import pytest
import torch

from tests.runs import run, weights_of
from tests.tiny import tiny_checkpoint
from workbench.models import weight_loader
from workbench.models.source import open_model
from workbench.storage.writer import Background


def test_blocks_that_were_read_ahead_give_the_same_bytes(tmp_path, monkeypatch):
    source, taken, take = tiny_checkpoint(tmp_path / "source", dtype=torch.bfloat16), [], weight_loader.Prefetch.take
    plain = run(source, "w4a16", tmp_path / "plain")

    def noted(self, parameter):
        taken.extend([parameter] * ((found := take(self, parameter)) is not None))
        return found

    monkeypatch.setattr(weight_loader, "pins_for", lambda device: True)
    monkeypatch.setattr(weight_loader.Prefetch, "take", noted)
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
    ahead = weight_loader.Prefetch(skeleton, torch.device("cuda", 0))
    with ahead.reading([name]):
        pass
    assert ahead._waiting[name].is_pinned()
    assert torch.equal(ahead.take(name).cpu(), skeleton.tensor(name).read())
