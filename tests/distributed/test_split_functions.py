"""Custom Functions that are made of torch's operators run on each rank's own rows."""

import copy
import logging

import pytest
import torch
import torch.distributed as dist
from torch.utils.flop_counter import FlopCounterMode

import abreast

from helpers.functions import CHECKPOINTS, PROGRAMS, Block, ByBackward, Stashing
from helpers.ranks import own
from helpers.twins import assert_same, assert_same_state

pytestmark = pytest.mark.ranks(3)
ALL = [*PROGRAMS, *CHECKPOINTS]


class Program(torch.nn.Module):
    """That of `helpers.parallel` would bring the simulated devices along."""

    def __init__(self, run):
        super().__init__()
        self.run = run
        self.a, self.b, self.c = (torch.nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        return self.run(self, x)


def step(model, x):
    """The results, the input's gradient and the FLOPs."""
    x = x.clone().requires_grad_()
    with FlopCounterMode(display=False) as counter:
        y = abreast.gather(model(x))
        sum(each.sin().sum() for each in (y if isinstance(y, tuple) else [y])).backward()
    return y, x.grad, counter.get_total_flops()


@pytest.mark.parametrize(
    ("how", "names"),
    [
        ("local", ["mixing", "a whole result's gradient", "a weight's gradient", "grad"]),
        ("stages", ["backward"]),
        *(pytest.param(how, ALL, marks=pytest.mark.sweep) for how in ("whole", "local", "stages")),
    ],
)
def test_a_function_is_spread(how, names):
    rows, x = (0, 4, 2), torch.randn(6, 4)
    for name in names:
        twin = Program(PROGRAMS[name]) if name in PROGRAMS else Block(CHECKPOINTS[name])
        model = copy.deepcopy(twin)
        if how == "stages":
            if name == "whole arguments":  # It restores the generators, so a pipeline gathers it.
                continue
            model = abreast.ModelParallel(model, {"": "cpu"}, microbatches=2)
        model = abreast.DataParallel(model, batch="local" if how == "local" else "whole", gather=False)
        for _ in range(2):
            got, want = step(model, own(x, rows) if how == "local" else x), step(twin, x)
            assert_same(got[:2], (want[0], own(want[1], rows) if how == "local" else want[1]))
            assert_same_state(model, twin)
        share = rows[dist.get_rank()] / 6 if how == "local" else 1 / 3
        assert got[2] <= 1.15 * share * want[2], name


def test_double_backward():
    for name in ("weights", "several results", "mixing", "a whole result's gradient"):
        twin, x = Program(PROGRAMS[name]), torch.randn(7, 4, requires_grad=True)
        model = abreast.DataParallel(copy.deepcopy(twin))
        for each in (model, twin):
            torch.autograd.grad(each(x).sin().sum(), x, create_graph=True)[0].square().sum().backward()
        assert_same_state(model, twin)


def test_with_sharded_weights_only_a_backward_pass_of_its_own_gathers():
    programs = {"Stashing": lambda m, x: Stashing.apply(torch.sin, m.a(x)), None: PROGRAMS["weights"]}
    for slow, run in programs.items():
        twin, x = Program(run), torch.randn(6, 4)
        model = abreast.DataParallel(copy.deepcopy(twin), shard=True)
        with abreast.explain() as report:
            assert_same(step(model, x)[:2], step(twin, x)[:2])
        assert [each.operator for each in report.fallbacks] == [slow] * bool(slow)
        assert_same(model.a.weight.grad.full_tensor(), twin.a.weight.grad)


def test_all_ranks_gather_if_one_must():
    logger = logging.getLogger("rows") if dist.get_rank() == 1 else None
    twin, x = Program(lambda m, x: ByBackward.apply(lambda h: (logger, m.b(h))[1], m.a(x))), torch.randn(6, 4)
    model = abreast.DataParallel(copy.deepcopy(twin))
    with abreast.explain() as report:
        assert_same(step(model, x)[:2], step(twin, x)[:2])
    assert [each.operator for each in report.fallbacks] == ["ByBackward"]
    assert_same_state(model, twin)


def test_a_checkpoint_that_restores_the_generators_draws_the_same_again():
    model = abreast.DataParallel(Program(lambda _, x: Stashing.apply(lambda h: torch.dropout(h, 0.5, True), x)))
    x = torch.ones(6, 50, requires_grad=True)
    y = model(x)
    y.sum().backward()
    assert_same(x.grad, y)
    assert len(y.unique(dim=0)) == 6
