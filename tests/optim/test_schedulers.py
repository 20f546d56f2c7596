"""Schedulers that are hard to find, and the plateau scheduler's checks."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from abreast import Ensemble, optim

from helpers.populations import RATES, Population, adamw, one_rate
from helpers.steps import slow_path_warnings

pytestmark = pytest.mark.usefixtures("float64")


def linears(count=4):
    return Ensemble(nn.Linear(4, 2) for _ in range(count))


class Wrapped(torch.optim.Optimizer):
    """As Accelerate's and Lightning's, it has no state of its own."""

    state = property(lambda self: self.optimizer.state)
    param_groups = property(lambda self: self.optimizer.param_groups)

    def __init__(self, optimizer):
        self.optimizer = optimizer


@pytest.mark.parametrize("depth", [1, 2])
def test_schedulers_of_a_wrapped_optimizer_follow(depth):
    optimizer = adamw(ensemble := linears())
    for _ in range(depth):
        optimizer = Wrapped(optimizer)
    scheduler, plateau = lr_scheduler.LambdaLR(optimizer, lambda _: 1.0), optim.ReduceLROnPlateau(optimizer)
    plateau.step([0, 1, 2, 3])
    ensemble.select_members([3, 0], optimizer)
    assert (scheduler.base_lrs, plateau.best) == ([RATES[3], RATES[0]], [3, 0])


@pytest.mark.parametrize("has_dict", [True, False])
def test_a_home_made_scheduler_is_reported_and_left_alone(has_dict):
    class Warmup:
        def __init__(self, optimizer):
            self.opt, self.base_lrs, self.scores = optimizer, list(RATES), [0.0] * 4

    warmup = Warmup(optimizer := adamw(ensemble := linears()))
    assert not has_dict or vars(warmup)  # Python makes an object's dict when it is first asked for.
    with slow_path_warnings(), pytest.warns(UserWarning, match="Warmup.base_lrs") as caught:
        ensemble.select_members([1, 0, 3, 2], optimizer)
    assert (len(caught), warmup.base_lrs) == (1, RATES)


def test_an_initial_rate_does_not_reach_an_earlier_state_dict():
    scheduler = lr_scheduler.ConstantLR(optimizer := adamw(linears()))
    saved = scheduler.state_dict()
    optimizer.set_hyperparameters(1, initial_lr=0.7)
    assert (saved["base_lrs"][1], scheduler.base_lrs[1]) == (RATES[1], 0.7)


@pytest.mark.parametrize(("kind", "count"), [(optim.ReduceLROnPlateau, 5), (lr_scheduler.ReduceLROnPlateau, 4)])
def test_the_plateau_scheduler_refuses_the_state_of_other_members(kind, count):
    ensemble, other = linears(), linears(count)
    scheduler = optim.ReduceLROnPlateau(one_rate(ensemble))
    before = copy.deepcopy(scheduler.state_dict())
    with pytest.raises(ValueError, match="each of the optimizer's 4 members"):
        scheduler.load_state_dict(kind(one_rate(other), patience=1).state_dict())
    assert scheduler.state_dict() == before


def test_the_plateau_scheduler_says_that_a_trunk_has_no_metric():
    trunk = nn.Linear(4, 4)
    ensemble = Ensemble([nn.Sequential(trunk, nn.Linear(4, 2)) for _ in range(2)], shared=["0"])
    optimizer = optim.SGD([{"params": ensemble.get_submodule(name).parameters()} for name in "01"], 1)
    with pytest.warns(UserWarning, match=r"shape \[4, 4\] is no single member's"):
        scheduler = optim.ReduceLROnPlateau(optimizer, patience=0)
    for metrics in ([1, 1], [0, 1]):
        scheduler.step(metrics)
    assert scheduler.get_last_lr() == [1, 1, 0.1]


@pytest.mark.parametrize("order", [1, -1])
def test_going_back_to_a_checkpoint_from_before_members_had_their_own_values(order):
    run = Population(one_rate, schedule=lambda optimizer, i=None: lr_scheduler.LambdaLR(optimizer, lambda t: 0.9**t))
    run.step()
    saved = [(each, copy.deepcopy(each.state_dict())) for each in (run.optimizer, run.scheduler)]
    run.optimizer.set_hyperparameters(0, lr=0.5, initial_lr=0.5)
    for each, state in saved[::order]:
        each.load_state_dict(state)
    run.step(times=2)
    run.select([1, 0])
    run.step()
