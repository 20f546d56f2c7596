"""Each member under abreast.optim, against that member alone under torch.optim."""

import copy
import io

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import abreast
from abreast import Ensemble, optim

from helpers.members import Model, assert_members_match, mlp, stack
from helpers.populations import Population, adafactor, adamw, sgd
from helpers.twins import assert_same

pytestmark = pytest.mark.usefixtures("float64")

RATES = [0.1, 0.01, 0.0, 0.03]
SETTINGS = [
    ("Adam", {}),
    ("Adam", {"lr": RATES}),
    ("Adam", {"lr": RATES, "weight_decay": [0.0, 0.1, 0.2, 0.3], "amsgrad": True, "maximize": True}),
    ("Adam", {"betas": [(0.9, 0.99), (0.0, 0.5), (0.5, 0.9), (0.8, 0.0)], "eps": [1e-8, 1e-3, 0.1, 1e-4]}),
    ("AdamW", {"lr": 0.1}),
    ("AdamW", {"lr": RATES, "weight_decay": [0.3, 0.0, 0.2, 0.1], "eps": [1e-8, 1e-3, 0.1, 1e-4], "amsgrad": True}),
    ("SGD", {"lr": 0.1, "weight_decay": 0.1}),
    ("SGD", {"lr": RATES, "momentum": 0.9, "nesterov": True, "maximize": True}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3}),
    ("SGD", {"lr": 0.1, "momentum": [0.9, 0.0, 0.5, 0.1], "dampening": [0.2, 0.5, 0, 0.9], "weight_decay": RATES}),
]
each_setting = pytest.mark.parametrize(("name", "settings"), SETTINGS, ids=str)


class Race:
    """An ensemble under one of our optimizers, beside its members under one of torch's each."""

    def __init__(self, name, settings, fuse=True, width=5):
        self.members = [mlp(3, width, 1) for _ in range(4)]
        self.ensemble = Ensemble(self.members, fuse=fuse)
        self.ours = getattr(optim, name)(self.ensemble.parameters(), **settings)
        self.theirs = [
            getattr(torch.optim, name)(
                m.parameters(), **{k: v[i] if type(v) is list else v for k, v in settings.items()}
            )
            for i, m in enumerate(self.members)
        ]

    def backward(self, chosen=None):
        x = torch.randn(6, 3)
        model = self.ensemble if chosen is None else self.ensemble.subset(chosen)
        model(x).sub(1).square().mean((1, 2)).sum().backward()
        for index in range(4) if chosen is None else chosen:
            self.members[index](x).sub(1).square().mean().backward()

    def step(self, *passes, stopped=()):
        for optimizer in (self.ours, *self.theirs):
            optimizer.zero_grad()
        for chosen in passes or [None]:
            self.backward(chosen)
        for index, optimizer in enumerate((*self.theirs, self.ours)):
            if index not in stopped:
                optimizer.step()
        assert_members_match(self.ensemble, self.members)


@each_setting
def test_each_member_follows_its_own_path(name, settings):
    race = Race(name, settings)
    assert isinstance(race.ours, torch.optim.Optimizer)
    for _ in range(4):
        race.step()


def test_a_members_first_step_with_momentum_is_not_dampened_however_late():
    race = Race("SGD", {"lr": 0.1, "momentum": [0.9, 0.0, 0.5, 0.0], "dampening": 0.3})
    race.step()
    race.step([1, 2])
    for group in (race.ours.param_groups[1], race.theirs[1].param_groups[0]):
        group["momentum"] = 0.7
    race.step()
    race.step()


def test_parameters_larger_than_a_chunk(monkeypatch):
    monkeypatch.setattr(abreast._kernels.native, "library_if_any", lambda: None)  # As on a GPU.
    race = Race("Adam", {"lr": RATES}, width=60_000)
    race.step()
    race.step()


@each_setting
@pytest.mark.parametrize("fuse", [True, False])
def test_a_member_that_took_no_part_is_left_alone(name, settings, fuse):
    race = Race(name, settings, fuse)
    for passes in ([[3, 1]], [[0]], [None], [[1, 0], [3, 1]], [[2, 3], None], [[0, 2]], [None]):
        race.step(*passes)


def test_absence_survives_zeroing_in_place_and_clipping():
    race = Race("AdamW", {"lr": 0.1})
    race.step()
    before = race.ensemble.member(0).state_dict()
    race.ours.zero_grad(set_to_none=False)
    race.backward([1, 2])
    assert optim.clip_grad_norm_(race.ensemble.parameters(), 0.1)[0] == 0
    race.ours.step()
    assert_same(race.ensemble.member(0).state_dict(), before, 0)


def test_a_member_whose_gradient_is_truly_zero_still_steps():
    race = Race("AdamW", {"lr": 0.1})
    race.step([0, 1])
    for optimizer in (race.ours, *race.theirs):
        optimizer.zero_grad()
    for model in (race.ensemble.subset([0, 1]), *race.members[:2]):
        (model(torch.randn(6, 3)) * -0.0).sum().backward()
    for optimizer in (race.ours, *race.theirs):
        optimizer.step()
    assert_members_match(race.ensemble, race.members)


@each_setting
def test_freeze_stops_weights_and_state(name, settings):
    race = Race(name, settings)
    race.step()
    race.ours.freeze([1])
    race.ours.freeze(torch.tensor([False, False, False, True]))
    before = copy.deepcopy(race.ours.state_dict()["state"])
    race.step(stopped=(1, 3))
    race.step([1, 2], stopped=(1, 3))
    for index, state in race.ours.state_dict()["state"].items():
        for key, value in state.items():
            assert torch.equal(value[[1, 3]], before[index][key].expand_as(value)[[1, 3]])


@each_setting
def test_resuming_from_a_checkpoint_is_exact(name, settings):
    race = Race(name, settings)
    race.step([0, 1])
    race.ours.freeze([3])
    torch.save(race.ours.state_dict(), file := io.BytesIO())
    race.ours = getattr(optim, name)(race.ensemble.parameters(), **settings)
    race.ours.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    race.step(stopped=[3])
    race.ensemble, race.ours = copy.deepcopy((race.ensemble, race.ours))
    race.step(stopped=[3])


def test_a_state_with_other_strides_is_not_given_to_the_fused_kernel():
    race = Race("Adam", {"lr": RATES})
    race.step()
    for state in race.ours.state.values():
        state["exp_avg"] = state["exp_avg"].mT.contiguous().mT
    race.step()


@pytest.mark.parametrize(
    "schedule",
    [
        lambda o, _: lr_scheduler.StepLR(o, 2, 0.5),
        lambda o, _: lr_scheduler.CosineAnnealingLR(o, 4, eta_min=0.005),
        lambda o, _: lr_scheduler.LambdaLR(o, lambda step: 1 / (1 + step)),
        lambda o, peak: lr_scheduler.OneCycleLR(o, peak, total_steps=8),
        lambda o, _: lr_scheduler.SequentialLR(o, [lr_scheduler.LinearLR(o), lr_scheduler.ExponentialLR(o, 0.9)], [2]),
        lambda o, _: lr_scheduler.ReduceLROnPlateau(o, patience=0, min_lr=0.002),
    ],
)
@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_stock_schedulers(name, schedule):
    race = Race(name, {"lr": RATES})
    schedulers = [schedule(race.ours, RATES), *map(schedule, race.theirs, RATES)]
    for _ in range(5):
        race.step()
        for scheduler in schedulers:
            scheduler.step(*[1.0] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))
    assert schedulers[0].get_last_lr() == [scheduler.get_last_lr()[0] for scheduler in schedulers[1:]]


def test_groups_may_mix_an_ensemble_with_other_parameters():
    ensemble, shared = Ensemble(nn.Linear(2, 1) for _ in range(4)), nn.Parameter(torch.tensor(1.0))
    groups = [{"params": ensemble.parameters(), "lr": np.array(RATES)}, {"params": [shared]}]
    optimizer, before = optim.SGD(groups, lr=0.5), ensemble.bias.detach().clone()
    assert optimizer.step(lambda: (ensemble.bias.sum() + shared).backward() or 7) == 7
    assert_same((before - ensemble.bias).flatten(), torch.tensor(RATES))
    assert shared == 0.5


def test_both_spellings_of_betas():
    def betas(value):
        return [group["betas"] for group in optim.Adam([torch.zeros(2, 3)], betas=value).param_groups]

    assert betas([(0.1, 0.2), (0.3, 0.4)]) == betas(([0.1, 0.3], [0.2, 0.4])) == [(0.1, 0.2), (0.3, 0.4)]
    assert betas(([0.1, 0.3], 0.5)) == [(0.1, 0.5), (0.3, 0.5)]
    assert betas([0.1, 0.2]) == [(0.1, 0.2)]


@pytest.mark.parametrize("order", [2, 1, "inf"])
@pytest.mark.parametrize("limits", [0.5, [0.1, 100, 0.5, float("inf")]])
def test_clipping_is_each_members_own(order, limits):
    race = Race("SGD", {})
    race.backward()
    race.ensemble.get_parameter("0.bias").grad[2, 0] = race.members[2][0].bias.grad[0] = torch.nan
    own = limits if isinstance(limits, list) else [limits] * 4
    expected = [nn.utils.clip_grad_norm_(m.parameters(), own[i], order) for i, m in enumerate(race.members)]
    assert_same(optim.clip_grad_norm_(race.ensemble.parameters(), limits, order), stack(expected))
    assert_members_match(race.ensemble, race.members)
    with pytest.raises(RuntimeError, match=r"members \[2\]"):
        optim.clip_grad_norm_(race.ensemble.parameters(), limits, error_if_nonfinite=True)


@each_setting
def test_one_members_nan_never_reaches_another(name, settings):
    race = Race(name, settings)
    race.ensemble.get_parameter("0.weight").data[1] = race.members[1][0].weight.data[:] = torch.nan
    for _ in range(3):
        race.step()
    assert all(parameter[[0, 2, 3]].isfinite().all() for parameter in race.ensemble.parameters())


@pytest.mark.parametrize("make", [adamw, sgd, adafactor])
@pytest.mark.parametrize("unscale_first", [False, True])
def test_grad_scaler_skips_only_the_member_that_overflowed(make, unscale_first):
    torch.set_default_dtype(torch.float32)
    run = Population(make)
    models, optimizers = [run.model, *run.members], [run.optimizer, *run.optimizers]
    scalers = [torch.amp.GradScaler("cpu") for _ in models]
    for turn in range(4):
        xs = torch.randn(4, 6, 4)
        xs[1, 0, 0] = torch.inf if turn == 1 else 0
        for model, x, optimizer, scaler in zip(models, [abreast.each(xs), *xs], optimizers, scalers, strict=True):
            optimizer.zero_grad()
            scaler.scale(model(x).square().mean((-1, -2)).sum()).backward()
            if unscale_first:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
    assert scalers[0].get_scale() == 2**15
    assert_members_match(run.model, run.members, 1e-5)


def test_a_frozen_member_stops_lowering_the_shared_scale():
    torch.set_default_dtype(torch.float32)
    race, scaler = Race("Adam", {}), torch.amp.GradScaler("cpu")
    race.ensemble.get_parameter("0.weight").data[1] = torch.nan
    race.ours.freeze([1])
    for _ in range(5):
        race.ours.zero_grad()
        scaler.scale(race.ensemble(torch.randn(6, 3)).sum()).backward()
        scaler.step(race.ours)
        scaler.update()
    assert scaler.get_scale() >= 2**15


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda p: optim.Adam(p, lr=[0.1] * 3), ValueError, r"lr is for 3 members.*\[4, 5, 3\].*ensemble\.parameters"),
        (lambda p: optim.Adam(p, lr=[]), ValueError, "lr is for 0 members"),
        (lambda p: optim.Adam(p, lr=[0.1, -1, 0, 0]), ValueError, "lr must be at least 0.*got -1"),
        (lambda p: optim.Adam(p, lr=[[0.1]] * 4), ValueError, r"got \[0.1\]"),
        (lambda p: optim.Adam(p, betas=(0.9, 1)), ValueError, "below 1"),
        (lambda p: optim.Adam(p, betas=0.9), ValueError, "must be a pair"),
        (lambda p: optim.SGD(p, momentum=0.9, dampening=0.1, nesterov=True), ValueError, "dampening of 0"),
        (lambda p: optim.SGD(p).freeze([4]), IndexError, "no member 4"),
        (lambda p: optim.SGD(p).freeze(1), TypeError, r"freeze\(\[1\]\)"),
        (lambda p: optim.SGD([*p, torch.zeros(7)]).freeze([0]), ValueError, r"shape \[7\]"),
        (lambda p: optim.clip_grad_norm_(p, [1.0] * 5), ValueError, "max_norm is for 5 members"),
        (lambda p: optim.clip_grad_norm_(mlp(3, 5, 1).parameters(), 1.0), ValueError, r"ensemble\.parameters"),
    ],
)
def test_bad_input(use, error, message):
    with pytest.raises(error, match=message):
        use(Ensemble(mlp(3, 5, 1) for _ in range(4)).parameters())


def test_a_member_that_goes_on_lowering_the_shared_scale_is_named():
    torch.set_default_dtype(torch.float32)
    race, scaler = Race("Adam", {}), torch.amp.GradScaler("cpu")
    race.ensemble.get_parameter("0.weight").data[1] = torch.nan
    with pytest.warns(UserWarning, match=r"members \[1\] have not been finite.*freeze\(\[1\]\)"):
        for _ in range(8):
            race.ours.zero_grad()
            scaler.scale(race.ensemble(torch.randn(6, 3)).sum()).backward()
            scaler.step(race.ours)
            scaler.update()


@pytest.mark.parametrize("fuse", [True, False])
def test_a_gradient_of_negative_zero_is_not_taken_for_absence(fuse):
    members = [Model(lambda self: self.gain * -0.0, gain=nn.Parameter(torch.ones(()))) for _ in range(3)]
    ensemble = Ensemble(members, fuse=fuse)
    ensemble.subset([0, 2])().sum().backward()
    optim.AdamW(ensemble.parameters(), lr=1, weight_decay=0.5).step()
    assert ensemble.gain.tolist() == [0.5, 1, 0.5]


@pytest.mark.parametrize("name", "SGD Adam AdamW Adamax NAdam RAdam RMSprop Adagrad Adadelta ASGD Rprop".split())
def test_the_stock_optimizers_that_the_docs_call_right(name):
    members, x = [mlp(3, 2) for _ in range(3)], torch.randn(4, 3)
    ensemble = Ensemble(members)
    for model in (ensemble, *members):
        optimizer = getattr(torch.optim, name)(model.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            model(x).square().sum().backward()
            optimizer.step()
    assert_members_match(ensemble, members)


def test_a_member_is_also_frozen_in_a_group_that_is_added_later():
    ensemble = Ensemble(nn.Linear(2, 1) for _ in range(2))
    optimizer, before = optim.SGD([ensemble.weight], lr=1), ensemble.bias.detach().clone()
    optimizer.freeze([0])
    optimizer.add_param_group({"params": [ensemble.bias], "lr": [1, 2]})
    ensemble(torch.ones(2)).sum().backward()
    optimizer.step()
    assert_same((before - ensemble.bias).flatten(), torch.tensor([0.0, 2.0]))
    optimizer.param_groups[0]["lr"] = [1, 2]
    with pytest.raises(TypeError, match="when you make the optimizer"):
        optimizer.step()


def test_a_member_gains_and_loses_momentum():
    race = Race("SGD", {"lr": 0.1, "momentum": [0.9, 0.0, 0.5, 0.0]})
    for momentum in (0.0, 0.8, 0.0, 0.5):
        race.ours.set_hyperparameters(1, momentum=momentum)
        race.theirs[1].param_groups[0]["momentum"] = momentum
        race.step()
