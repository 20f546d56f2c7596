"""A custom kernel launches on the current device, so that must be the one with its operands."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast

import simdevices
from helpers.members import Model

launches = []


def launch(x):
    launches.append((x.device.index, simdevices.current_device()))
    return x.clone()


@torch.library.custom_op("abreast_tests::launch", mutates_args=())
def operator(x: torch.Tensor) -> torch.Tensor:
    return launch(x)


operator.register_autograd(lambda ctx, grad: grad)


class Function(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: launch(x) if x.data_ptr() else x)
    backward = staticmethod(lambda ctx, grad: launch(grad))


@pytest.mark.parametrize("kernel", [operator, Function.apply], ids=["operator", "Function"])
@pytest.mark.parametrize(
    "options", [{"device_ids": [3]}, {"device_ids": [1, 2]}, {"device_ids": [1, 2], "shard": True}]
)
def test_on_weights_on_rows_and_in_a_recomputation(kernel, options):
    def forward(model, x):
        for layer in model.layers:
            x = checkpoint(lambda x, w=layer.weight: kernel(x @ kernel(w)).sin(), x, use_reentrant=False)
        return x

    launches.clear()
    model = abreast.DataParallel(Model(forward, layers=nn.ModuleList(nn.Linear(4, 4) for _ in range(2))), **options)
    model(torch.randn(4, 4)).sum().backward()
    assert len(launches) >= 8 and all(device == current for device, current in launches), launches
    assert simdevices.current_device() == 0
