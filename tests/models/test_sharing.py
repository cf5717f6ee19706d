import copy
import itertools
import random

import pytest
import torch
from accelerate import init_empty_weights, load_checkpoint_and_dispatch
from safetensors.torch import load_model, save_file
from torch import nn

import workbench as wb
from tests.models.graphs import offloaded, output, random_net, shared_net, tie_groups
from tests.models.loaded import assert_same, assert_sharded, stored, values
from tests.models.tiers import slow_except

OFFLOADS = ["none", "cpu", "disk", "map"]


@pytest.mark.filterwarnings("ignore:A tensor that does not fit")
@pytest.mark.parametrize("how", OFFLOADS)
@pytest.mark.parametrize("seed", slow_except(range(15), 0, 1, 2))
def test_any_graph_of_ties_and_views_comes_back(seed, how, tmp_path):
    choose = random.Random(f"{seed} {how}")
    net = random_net(seed, 1)
    expected, groups = values(net), tie_groups(net)
    net = offloaded(net, how, tmp_path / "offload", seed)
    if choose.random() < 0.5:
        output(net)
    limit, is_safe = choose.choice([200, 500, 900, 4000, 10**6]), choose.random() < 0.75
    folder = wb.save(net, tmp_path / "saved", limit, safe_serialization=is_safe)

    assert_sharded(folder, limit)
    found = stored(folder)
    assert_same(found, {name: expected[name] for name in found})
    assert all(len(names & found.keys()) <= 1 for names in groups)
    assert_same(values(net), expected)

    fresh = random_net(seed, 2)
    addresses = [parameter.data_ptr() for parameter in fresh.parameters()]
    assert_same(values(wb.load_state(fresh, folder)), expected)
    assert all(any(names <= now for now in tie_groups(fresh)) for names in groups)
    assert {parameter.data_ptr() for parameter in fresh.parameters()} == set(addresses)

    elsewhere = offloaded(random_net(seed, 3), choose.choice(OFFLOADS[1:]), tmp_path / "again", seed + 1)
    if choose.random() < 0.5:
        output(elsewhere)
    assert_same(values(wb.load_state(elsewhere, folder)), expected)
    torch.testing.assert_close(output(elsewhere), output(fresh), rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("how", OFFLOADS)
def test_equal_values_never_become_one_tensor(how, tmp_path):
    def copies(how):
        layer = nn.Linear(8, 8)
        nn.init.zeros_(layer.bias)
        return offloaded(nn.Sequential(layer, copy.deepcopy(layer)), how, tmp_path / str(next(numbers)))

    numbers = itertools.count()
    output(net := copies(how))
    folder = wb.save(net, tmp_path / "saved")
    # disk_offload leaves nothing by which a copy could be told from a tie.
    assert net.state_dict().keys() - stored(folder).keys() == ({"1.weight"} if how == "disk" else set())
    fresh = wb.load_state(copies("none"), folder)
    assert_same(values(fresh), values(net))
    assert len(tie_groups(fresh)) == 4
    different = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    assert_same(values(wb.load_state(copies(how), wb.save(different, tmp_path / "different"))), values(different))


def test_a_tie_that_never_was_in_memory_is_stored_once(tmp_path):
    with init_empty_weights():
        net = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8)).eval()
    net[2].weight, net[2].bias = net[0].weight, net[0].bias
    save_file(values(shared_net()), file := tmp_path / "weights.safetensors", {"format": "pt"})
    places = {"0": "disk", "1": "cpu", "2": "disk"}
    output(load_checkpoint_and_dispatch(net, str(file), places, offload_folder=tmp_path / "offload"))
    load_model(fresh := shared_net(seed=1), wb.save(net, tmp_path / "saved") / "model.safetensors")
    assert_same(values(fresh), values(shared_net()))


@pytest.mark.parametrize("how", OFFLOADS)
def test_two_ties_with_equal_values_stay_two(how, tmp_path):
    def twins(seed):
        return nn.Sequential(*shared_net(seed), *shared_net(seed))

    net = offloaded(twins(0), how, tmp_path / "offload")
    output(net)
    assert_same(values(wb.load_state(twins(1), wb.save(net, tmp_path / "saved"))), values(twins(0)))


def test_a_module_that_is_used_twice_is_stored_once(tmp_path):
    layer = nn.Linear(8, 8)
    assert stored(wb.save(nn.Sequential(layer, layer), tmp_path / "saved")).keys() == {"0.weight", "0.bias"}


def test_one_address_is_not_enough_for_a_tie(tmp_path):
    net, buffer = nn.Module(), torch.arange(4.0).view(2, 2)
    tensors = {"floats": buffer, "bits": buffer.view(torch.int32), "none": torch.ones(0), "nothing": torch.ones(0)}
    tensors |= {"transposed": buffer.t(), "flat": buffer.flatten(), "first": buffer[0]}
    for name, tensor in tensors.items():
        net.register_buffer(name, tensor)
    assert_same(stored(wb.save(net, tmp_path / "saved")), tensors)
