"""Two ranks against one process. `make test-gpu` gives them NCCL, on two GPUs or on one, and `make test` gloo.

The model has what NCCL and cuDNN are strict about and gloo is not: collectives of the rules among the gradients'
buckets, ranks that use different heads, and an RNN whose weights FSDP owns.
"""

import copy
import io
import os
import sys
import warnings
from contextlib import nullcontext, redirect_stdout, suppress
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast
from abreast import __main__ as self_check
from abreast._distributed import launch, reducer

from helpers.ranks import Pool, loopback, one_order_on_all_ranks, own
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
        with nullcontext() if shard else one_order_on_all_ranks():  # In another order, NCCL hangs only at times.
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
    with torch.no_grad():  # The ranks have unequal numbers of batches.
        batches = x[:3, None].to(model.output_device)[dist.get_rank() :: 2]
        dist.all_reduce(total := sum(model.eval().module(batch, targets[3:])[1] for batch in batches))
    assert_same(total, twin.eval()(x[:3], targets[3:] * 3)[1])


def evaluate_shards():
    """A rank that has run out of batches goes on with no rows."""
    twin, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval(), torch.randn(3, 2, 4)
    model = abreast.DataParallel(copy.deepcopy(twin), batch="local", shard=True)
    with torch.no_grad():
        for batch in [*x[dist.get_rank() :: 2], x[0, :0]][:2]:
            assert_same(model(batch), twin(batch))


def fail_before_backward():
    """Rank 0 waits for gradients. Rank 1 must be able to end, and NCCL's shutdown would wait for rank 0."""
    model = abreast.DataParallel(nn.Linear(2, 2))
    loss = model(torch.ones(4, 2)).sum()
    if dist.get_rank() == 0:
        with suppress(RuntimeError):
            loss.backward()
    else:
        sys.last_value = OSError("the disk is full")  # As Python sets it, before it runs the functions of `atexit`.
        with mock.patch.object(dist, "destroy_process_group", wraps=dist.destroy_process_group) as destroy:
            launch._stop()
        os._exit(3 + destroy.called)


def check_itself():
    with redirect_stdout(io.StringIO()) as printed:
        status = self_check._main()
    assert status == 0, printed.getvalue()
    assert (printed.getvalue().count(": ok"), "Ranks: 2" in printed.getvalue()) == (
        (0, False) if dist.get_rank() else (6, True)
    )


def start(by_the_script):
    """NCCL refuses two ranks on one GPU, unless it takes them for two machines. They then talk over loopback."""
    rank = os.environ["RANK"] = os.environ["LOCAL_RANK"]
    if ON_GPUS and torch.accelerator.device_count() == 1:
        os.environ.update(NCCL_HOSTID=f"machine-{rank}", NCCL_NET="Socket")
    if by_the_script:  # As a DDP script does. Its group takes tensors of one device only.
        device = launch.own_device(None)
        dist.init_process_group(dist.get_default_backend_for_device(device), device_id=device if ON_GPUS else None)


@pytest.mark.parametrize("by_the_script", [False, pytest.param(True, marks=() if ON_GPUS else pytest.mark.sweep)])
def test_two_ranks_train_as_one_process(by_the_script):
    pool = Pool(2, RANK="", NCCL_SOCKET_IFNAME=loopback()["GLOO_SOCKET_IFNAME"], ABREAST_TIMEOUT="60")
    try:
        pool.run(__file__, "start", {"by_the_script": by_the_script})
        for shard in (False, True):
            pool.run(__file__, "train", {"shard": shard})
        for name in ("join", "evaluate_shards", "check_itself"):
            pool.run(__file__, name, {})
        for pipe in pool.pipes:
            pipe.send((__file__, "fail_before_backward", {}))
        pool.processes[1].join(30)
        assert pool.processes[1].exitcode == 3
    finally:
        pool.close()
