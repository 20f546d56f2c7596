import pytest
import torch
from torch import nn

import abreast
from abreast import _devices as devices

import simdevices
from helpers.twins import assert_same


@pytest.fixture(autouse=True)
def _untested_links():
    devices.link_works.cache_clear()
    yield
    devices.link_works.cache_clear()


def test_each_link_is_tested_once():
    x, copies = torch.ones(3, device="sim:4"), []
    for _ in range(2):
        with simdevices.record() as trace:
            devices.send(devices.send(x, torch.device("sim:5")), x.device)
        copies.append((trace.copies["sim:4", "sim:5"], trace.copies["sim:5", "sim:4"]))
    assert copies == [(2, 2), (1, 1)]


def test_a_link_that_leaves_the_last_copy_in_place_is_noticed(monkeypatch):
    stock, last = torch.Tensor.to, {}

    def dropping(tensor, device):
        if (str(tensor.device), str(device)) != ("sim:1", "sim:0"):
            last[device] = stock(tensor, device)
        return last[device]

    monkeypatch.setattr(torch.Tensor, "to", dropping)
    with pytest.warns(RuntimeWarning, match="arrive damaged"):
        assert not devices.link_works(torch.device("sim:0"), torch.device("sim:1"))


def test_a_link_that_delivers_zeros_is_avoided(monkeypatch):
    stock = torch.Tensor.to

    def lossy(tensor, *args, **kwargs):
        result = stock(tensor, *args, **kwargs)
        return result * 0 if (str(tensor.device), str(result.device)) == ("sim:1", "sim:0") else result

    monkeypatch.setattr(torch.Tensor, "to", lossy)
    module, x = nn.Linear(3, 2), torch.randn(5, 3)
    expected = module(x).detach()  # Its graph would tie the weights to the CPU.
    with pytest.warns(RuntimeWarning, match="between sim:0 and sim:1 arrive damaged"):
        y = abreast.DataParallel(module, [0, 1])(x)
    with simdevices.record() as trace:
        y.sum().backward()
    assert_same(y, expected, 1e-6)
    assert_same(module.bias.grad, torch.full((2,), 5.0))
    assert all("cpu" in link for link in trace.copies)
