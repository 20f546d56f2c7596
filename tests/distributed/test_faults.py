"""When one rank fails, every other ends with an error that names the cause."""

import os
import signal
import socket
import sys
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import abreast
from abreast._distributed import launch, world

from helpers.ranks import Pool, two_nodes


class Faulty(nn.Sequential):
    def forward(self, x, fault):
        if dist.get_rank() == 1 and fault == "raises":
            raise KeyError("a bad sample")
        if dist.get_rank() == 1 and fault == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if dist.get_rank() == 1 and fault == "stuck":
            time.sleep(10)
        return super().forward(x)


def train(fault):
    model = abreast.DataParallel(Faulty(nn.Linear(2, 2), nn.BatchNorm1d(2)), batch="local")
    for _ in range(2):
        y = model(torch.randn(2, 2) + dist.get_rank(), fault)
        if dist.get_rank() != 1 or fault != "skips backward":
            y.sum().backward()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raises", "Rank 1 raised KeyError: 'a bad sample'"),
        ("killed", "Rank 1 did not answer: killed"),
        pytest.param(
            "stuck",
            "Rank 1 did not answer: killed, or else busy for over 5 s, which ABREAST_TIMEOUT sets",
            marks=pytest.mark.sweep,
        ),
        ("skips backward", "Rank 1 waited for the next call. Every rank must make the same calls and backward passes"),
    ],
)
def test_the_others_say_why_they_stop(fault, cause):
    pool = Pool(2, ABREAST_TIMEOUT="5")
    try:
        survivor, culprit = pool.outcomes(__file__, "train", {"fault": fault})
    finally:
        pool.close()
    assert cause in survivor.splitlines()[-1]
    assert culprit is not None


SCRIPT = """
import os, torch, abreast
model = abreast.DataParallel(torch.nn.Linear(2, 2))
for step in range(3):
    model(torch.ones(4, 2)).sum().backward()
    if os.environ["RANK"] == "1":
        raise OSError("the disk is full")
"""


def test_an_error_in_the_training_loop_ends_both_nodes(tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    (first, heard), (second, _) = two_nodes(tmp_path / "job.py")
    assert first != 0 and second != 0
    assert "Rank 0 lost the other ranks" in heard and "Rank 1 raised OSError: the disk is full" in heard


def test_a_bad_time_out_is_refused(monkeypatch):
    monkeypatch.setenv("ABREAST_TIMEOUT", "10min")
    with pytest.raises(ValueError, match="such as 600, but it is '10min'"):
        launch.connect(torch.device("cpu"))


def test_each_rank_takes_its_own_device(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "2")
    assert [str(launch.own_device(each)) for each in (None, [4, 5, 6], [1], ["cpu"] * 2)] == [
        "sim:2",
        "sim:6",
        "sim:1",
        "cpu",
    ]
    with pytest.raises(ValueError, match=r"none for local rank 2 among \['sim:0', 'sim:1'\]. Start at most 2"):
        launch.own_device([0, 1])
    monkeypatch.setattr(launch, "default_devices", lambda: [torch.device("sim:0")])  # The launcher hides the others.
    assert str(launch.own_device(None)) == "sim:0"


def test_a_rank_on_an_accelerator_connects_its_groups_before_any_backward():
    stand_in = mock.Mock(**{"get_default_backend_for_device.return_value": "nccl", "get_rank.return_value": 1})
    default, device = stand_in.group.WORLD, torch.device("sim:1")
    stand_in.new_group.side_effect = lambda backend, timeout: mock.Mock(backend=backend, bound=default.bound_device_id)
    stand_in.get_backend_config.return_value, default.bound_device_id = "sim:nccl", device  # As a DDP script has it.
    with (
        mock.patch.multiple(launch, dist=stand_in, _world=None, choose_interface=stand_in.choose_interface),
        mock.patch.multiple(world, dist=stand_in, atexit=mock.DEFAULT, _torch=mock.DEFAULT),
        torch.accelerator.device_index(0),
    ):
        joined = launch.connect(device)
        assert torch.accelerator.current_device_index() == 1
        assert launch._backend(device) == "cpu:gloo,sim:nccl"
    names = [name for name, *_ in stand_in.method_calls]
    assert names.index("choose_interface") < names.index("new_group")
    groups = [(group.backend, group.bound) for group in (joined.host, joined.rows, joined.gradients)]
    assert groups == [("gloo", None), *[("cpu:gloo,sim:nccl", None)] * 2] and default.bound_device_id == device
    used = [(call.args[0].device, call.kwargs["group"]) for call in stand_in.all_reduce.call_args_list]
    assert used == [(device, joined.rows), (device, joined.gradients)]


@pytest.mark.ranks(2)
def test_a_rank_that_has_failed_ends_without_waiting_for_the_others():
    """NCCL's shutdown would wait for their collectives. gloo's does not, so count the calls."""

    def shuts_down():
        with mock.patch.object(dist, "destroy_process_group") as destroy:
            launch._stop()
        return destroy.called

    model = abreast.DataParallel(nn.Linear(2, 2))
    with pytest.raises(RuntimeError, match="shapes"):  # The script may catch it and call sys.exit.
        model(torch.ones(4, 3))
    assert not shuts_down()
    model(torch.ones(4, 2))
    assert shuts_down()
    with mock.patch.object(sys, "last_value", OSError(), create=True):
        assert not shuts_down()
    with mock.patch.dict(os.environ, TORCHELASTIC_USE_AGENT_STORE="True"):
        if dist.get_rank() == 1:  # It has caught an error outside a call.
            with mock.patch.object(world.World.all_reach, "__defaults__", (0.05,)):
                assert not shuts_down()
        dist.barrier()
        assert shuts_down()


class Tasks(nn.Module):
    def __init__(self, make_head):
        super().__init__()
        self.trunk, self.a, self.b = nn.Linear(2, 2), make_head(), make_head()

    def forward(self, x):
        return self.a(hidden := self.trunk(x)), self.b(hidden)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("shard", [False, True])
def test_ranks_that_went_backward_through_other_collectives_of_one_size_are_told(shard):
    model = abreast.DataParallel(
        Tasks(lambda: nn.Linear(2, 2) if shard else nn.BatchNorm1d(2)), batch="local", shard=shard
    )
    x = torch.randn(3, 2) + dist.get_rank()
    model(x)[dist.get_rank()].square().sum().backward()
    with pytest.raises(RuntimeError, match=r"Rank 1 went backward through other parts.*Add 0 \* result.sum"):
        model(x)
    for _ in range(2):
        results = model(x)
        (results[dist.get_rank()].square().sum() + 0 * results[1 - dist.get_rank()].sum()).backward()


@pytest.mark.parametrize(
    ("address", "settings", "chosen"),
    [
        ("127.0.1.1", {}, "eth0"),
        ("127.0.1.1", {"NCCL_SOCKET_IFNAME": "ib"}, "ib0"),
        ("127.0.1.1", {"NCCL_SOCKET_IFNAME": "^=eth0,docker0"}, "ib0"),
        ("127.0.1.1", {"GLOO_SOCKET_IFNAME": "bond0"}, "bond0"),
        ("127.0.1.1", {"LOCAL_WORLD_SIZE": "4"}, None),
        ("127.0.1.1", {"MASTER_ADDR": "127.0.0.1"}, None),
        ("192.0.2.7", {}, None),
    ],
)
def test_gloo_does_not_listen_on_loopback_for_other_machines(address, settings, chosen, monkeypatch, tmp_path):
    (tmp_path / "route").write_text("Iface Destination\ndocker0 000011AC\nib0 0000000A\neth0 00000000\n")
    monkeypatch.setattr(launch, "_ROUTES", tmp_path / "route")
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: [(0, 0, 0, "", (address, 0))])
    job = {"WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "first"}
    with mock.patch.dict(os.environ, job | settings, clear=True):
        launch.choose_interface()
        assert os.environ.get("GLOO_SOCKET_IFNAME") == chosen
