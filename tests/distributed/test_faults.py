"""When one rank fails, every other ends with an error that names the cause."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import abreast
from abreast._distributed import world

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
        ("stuck", "Rank 1 did not answer: killed, or else busy for over 5 s, which ABREAST_TIMEOUT sets"),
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
        world.join(torch.device("cpu"))


def test_each_rank_takes_its_own_device(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "2")
    assert [str(world.own_device(each)) for each in (None, [4, 5, 6], [1], ["cpu"] * 2)] == [
        "sim:2",
        "sim:6",
        "sim:1",
        "cpu",
    ]
    with pytest.raises(ValueError, match=r"none for local rank 2 among \['sim:0', 'sim:1'\]. Start at most 2"):
        world.own_device([0, 1])
