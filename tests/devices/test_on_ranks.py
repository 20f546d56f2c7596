"""Two ranks against one process. `make test-gpu` gives each a GPU and NCCL, and `make test` the CPU and gloo.

The model has what NCCL and cuDNN are strict about and gloo is not: collectives of the rules among the gradients'
buckets, ranks that use different heads, and an RNN whose weights FSDP owns.
"""

import copy
import io
import os
import warnings
from contextlib import redirect_stdout
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast
from abreast import __main__ as self_check
from abreast._distributed import launch, reducer

from helpers.ranks import Pool, loopback, own
from helpers.twins import assert_same, assert_same_state

ON_GPUS = bool(os.environ.get("ABREAST_REAL_DEVICES"))


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.norm, self.middle = nn.LSTM(3, 4, batch_first=True), nn.BatchNorm1d(4), nn.Linear(4, 4)
        self.head, self.other_head = nn.Linear(4, 2), nn.Linear(4, 2)

    def forward(self, x, recompute):
        hidden = self.norm(self.rnn(x)[0][:, -1])
        hidden = checkpoint(self.middle, hidden, use_reentrant=True) if recompute else self.middle(hidden)
        return self.head(hidden), self.other_head(hidden)


def train(shard):
    warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")
    with mock.patch.multiple(reducer, BUCKET=100, FIRST_BUCKET=100):
        twin = Reader()
        model = abreast.DataParallel(copy.deepcopy(twin), batch="local", shard=shard)
    backend = dist.get_backend_config(launch.current_world().gradients)
    assert (model.output_device.type != "cpu") == ON_GPUS
    assert dist.get_default_backend_for_device(model.output_device) in backend
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, twin)]
    for users in [[0, 1]] * 3 if shard else [[0, 1], [0, 1], [0], [0, 1], [1]]:
        x = torch.randn(6, 5, 3)
        main, extra = model(own(x, (3, 3)), not shard)
        (main.square().mean() + (extra.square().mean() if dist.get_rank() in users else 0)).backward()
        main, extra = twin(x, False)
        (main.square().mean() + sum(extra.split(3)[rank].square().mean() / 2 for rank in users)).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    state = {name: x.full_tensor() if hasattr(x, "full_tensor") else x for name, x in model.state_dict().items()}
    assert_same(state, dict(twin.state_dict()))


class Weighs(nn.Sequential):
    def forward(self, x, targets):
        y = super().forward(x)
        return y, sum(row.sum() * target["weights"].sum() for row, target in zip(y, targets, strict=True))


def join():
    """Lists whose tensors are on the host, lengths that differ, and the layer that has CUDA kernels of its own."""
    twin, x = Weighs(nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3)), torch.randn(4, 2, 7)
    synced = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(twin))
    model = abreast.DataParallel(synced, batch="local", dims={"targets": 0}, pad={"x": 0})
    targets, length = [{"weights": torch.randn(i)} for i in range(4)], 5 + 2 * dist.get_rank()
    x[:2, :, 5:] = 0
    y, loss = model(own(x, (2, 2))[..., :length], targets[2 * dist.get_rank() :][:2])
    whole, expected = twin(x, targets)
    loss.backward()
    expected.backward()
    assert_same((y, loss), (own(whole, (2, 2))[..., :length], expected))
    assert_same_state(model, twin)


def check_itself():
    with redirect_stdout(io.StringIO()) as printed:
        status = self_check._main()
    assert status == 0, printed.getvalue()
    assert (printed.getvalue().count(": ok"), "Ranks: 2" in printed.getvalue()) == (
        (0, False) if dist.get_rank() else (6, True)
    )


@pytest.mark.skipif(ON_GPUS and torch.accelerator.device_count() < 2, reason="needs two GPUs")
def test_two_ranks_train_as_one_process():
    pool = Pool(2, NCCL_SOCKET_IFNAME=loopback()["GLOO_SOCKET_IFNAME"], ABREAST_TIMEOUT="60")
    try:
        for shard in (False, True):
            pool.run(__file__, "train", {"shard": shard})
        pool.run(__file__, "join", {})
        pool.run(__file__, "check_itself", {})
    finally:
        pool.close()
