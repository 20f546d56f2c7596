"""`select_members` and `load_member`, against copying and dropping members in the loop."""

import copy
import gc
import io
import random
import signal
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from abreast import DataParallel, Ensemble, each, optim
from abreast._members import selection

from helpers.members import Model, loop, mlp, path_of, watched
from helpers.populations import RATES, WRAPS, Population, adafactor, adamw, normed, one_rate, sgd, stock
from helpers.steps import Twins, plain_step, slow_path_warnings, tiny
from helpers.twins import assert_same

pytestmark = pytest.mark.usefixtures("float64")

OURS = {"adamw": adamw, "sgd": sgd, "one rate": one_rate, "per member": adafactor}
each_of_ours = pytest.mark.parametrize("make", OURS.values(), ids=OURS)


@each_of_ours
def test_copying_growing_and_halving(make):
    run = Population(make, normed)
    parameters = list(run.model.parameters())
    run.step([0, 1])
    run.freeze([2])
    for indices in ([2, 0, 0, 3], [3, 1, 0, 2, 1, 1], [4, 2], [1], [0, 0]):
        run.step(times=2)
        run.select(indices)
        assert len(run.model) == len(indices)
    run.unfreeze([1])
    run.step(times=2)
    assert all(new is old for new, old in zip(run.model.parameters(), parameters, strict=True))


@pytest.mark.parametrize("name", "SGD Adam Adamax NAdam RAdam RMSprop Adagrad Adadelta ASGD Rprop".split())
def test_stock_optimizers(name):
    run = Population(stock(name, **{"momentum": 0.9} if name == "SGD" else {}), lambda i: nn.Linear(4, 2))
    for indices in ([3, 3, 0, 1], [2, 0]):
        run.step()
        run.select(indices)
    run.step()


@each_of_ours
@pytest.mark.parametrize("chosen", [None, [1, 3]])
def test_gradients_follow_and_a_member_without_one_is_left_alone(make, chosen):
    run = Population(make)
    run.step()
    run.zero_grad()
    run.backward(chosen)
    run.select([3, 0, 3])
    run.backward([2])
    run.apply()


def peaks(i):
    return RATES if i is None else RATES[i]


def decays(i):
    powers = [lambda step, power=power: 1 / (1 + step) ** power for power in range(4)]
    return powers if i is None else powers[i]


SCHEDULES = {
    "lambda": lambda o, i=None: lr_scheduler.LambdaLR(o, decays(i)),
    "restarts": lambda o, i=None: lr_scheduler.CosineAnnealingWarmRestarts(o, 3),
    "one cycle": lambda o, i=None: lr_scheduler.OneCycleLR(o, peaks(i), total_steps=12),
    "cyclic": lambda o, i=None: lr_scheduler.CyclicLR(o, 0.001, peaks(i), 3),
    "plateau": lambda o, i=None: lr_scheduler.ReduceLROnPlateau(o, patience=0, min_lr=peaks(i)),
    "sequence": lambda o, i=None: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.LambdaLR(o, decays(i))], [3]
    ),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_stock_schedulers_follow(name):
    run = Population(adamw, lambda i: nn.Linear(4, 2), SCHEDULES[name])
    for indices in ([3, 3, 0, 1, 2], [4, 0]):
        run.step(times=2)
        run.select(indices)
        assert run.scheduler.get_last_lr() == [each.get_last_lr()[0] for each in run.schedulers]
    run.step(times=2)


def test_a_list_of_an_unknown_scheduler_is_reported():
    class Mine(lr_scheduler.ConstantLR):
        pass

    run = Population()
    (scheduler := Mine(run.optimizer)).floors = [0.0] * 4
    with pytest.warns(UserWarning, match="Mine.floors"):
        run.model.select_members([1, 0], run.optimizer)
    assert scheduler.base_lrs == [RATES[1], RATES[0]]


def test_a_scheduler_that_the_collector_hides_can_be_passed():
    run = Population()
    scheduler = lr_scheduler.ConstantLR(run.optimizer)
    with mock.patch.object(gc, "get_referrers", lambda *_: []), mock.patch.object(gc, "get_freeze_count", lambda: 1):
        run.model.select_members([1, 0], run.optimizer, scheduler)
        assert scheduler.base_lrs == [RATES[1], RATES[0]]
        with pytest.warns(UserWarning, match="gc.freeze"):
            run.model.select_members([1, 0], run.optimizer)


def test_several_optimizers():
    def make(model, i=None):
        first, second = (model.get_submodule(name) for name in "02")
        return [adamw(first, i), stock("RMSprop")(second)]

    class Both(list):
        def step(self):
            return [optimizer.step() for optimizer in self]

        def zero_grad(self, _):
            return [optimizer.zero_grad() for optimizer in self]

    run = Population(make)
    run.optimizer = Both(run.optimizer)
    run.step()
    run.select([2, 2, 1])
    run.step()


@pytest.mark.parametrize("make", [adamw, stock("Adam"), adafactor])
def test_an_optimizer_that_was_left_out_raises_until_it_loads_other_state(make):
    run = Population(make)
    run.step()
    saved = copy.deepcopy([run.model.state_dict(), run.optimizer.state_dict()])
    run.model.select_members([1, 0, 2, 3])
    for use in (run.optimizer.step, lambda: run.model.select_members([0], run.optimizer)):
        with pytest.raises(RuntimeError, match="not passed to select_members"):
            use()
    run.model.load_state_dict(saved[0])
    run.optimizer.load_state_dict(saved[1])
    run.step()


class Moody(nn.Module):
    def __init__(self, i):
        super().__init__()
        self.layer, self.act, self.seen, self.scale = nn.Linear(4, 2), [torch.tanh, torch.sin][i % 2], [i], i + 1.0
        self.shift, self.options = torch.randn(2), {"gain": torch.randn(2), "name": "a"}
        self.register_buffer("table", torch.randn(4))
        if i == 1:
            self.layer.register_forward_hook(lambda module, args, y: y * 3)

    def forward(self, x):
        self.seen.append(len(self.seen))
        if len(self.seen) == 2:
            self.head = self.table[2:]
        self.table.add_(1)
        return self.act(self.layer(x)) * self.scale * self.options["gain"] + self.shift + self.head + sum(self.seen)


@pytest.mark.parametrize("indices", [[1, 1, 0, 3], [3, 1, 1, 2, 0]])
def test_attributes_and_hooks_follow_and_copies_are_independent(indices):
    members, x = [Moody(i) for i in range(4)], torch.randn(3, 4)
    ensemble = Ensemble(members, fuse=False)
    assert_same(ensemble(x), loop(members, x))
    ensemble.select_members(indices)
    members = [copy.deepcopy(members[i]) for i in indices]
    for _ in range(2):
        assert_same(ensemble(x), loop(members, x))
    assert list(ensemble.seen) == [member.seen for member in members]


def test_members_that_no_longer_differ_run_fused():
    acts = [torch.tanh, torch.sin, torch.tanh]
    ensemble = Ensemble(Model(lambda self, x: self.act(self.f(x)), f=nn.Linear(2, 2), act=act) for act in acts)
    ensemble.select_members([0, 2])
    assert path_of(watched(ensemble, torch.randn(3, 2))[1]) == "rules"


def test_a_tensor_that_the_user_gave_to_each_is_not_rearranged():
    ensemble, values = Ensemble(Model(lambda self: self.t * 1, t=1.0) for _ in range(3)), torch.arange(3.0)
    ensemble.t = each(values)
    ensemble.select_members([2, 1, 0])
    assert (ensemble().tolist(), values.tolist()) == ([2, 1, 0], [0, 1, 2])


def test_a_subset_keeps_its_places_until_their_number_changes():
    run, x = Population(), torch.randn(3, 4)
    subset = run.model.subset([1, 0])
    run.select([3, 2, 1, 0])
    assert_same(subset(x), loop([run.members[1], run.members[0]], x))
    run.select([2, 3])
    for use in (lambda: subset(x), lambda: subset.member(0), lambda: subset.subset([0])):
        with pytest.raises(RuntimeError, match="Make it again"):
            use()
    run.step([1])


@pytest.mark.parametrize("indices", [[1, 0, 2, 3], [1, 0]])
@pytest.mark.parametrize("chosen", [None, [1]])
def test_a_graph_from_before_raises_and_does_not_disturb_later_ones(indices, chosen):
    run = Population(member=lambda i: nn.Linear(4, 2))
    old = (run.model if chosen is None else run.model.subset(chosen))(torch.randn(3, 4)).sum()
    run.select(indices)
    run.step()
    run.step([1])
    with pytest.raises(RuntimeError, match=r"before select_members|modified by an inplace"):
        old.backward()


@pytest.mark.parametrize("make", [adamw, adafactor], ids=["adamw", "per member"])
@pytest.mark.parametrize("wrap", WRAPS)
def test_under_other_wrappers(wrap, make):
    run = Population(make, wrap=WRAPS[wrap])
    run.step()
    run.select([3, 3, 1], torch.tensor([3, 3, 1]))
    run.step([2])
    run.refill(1, mlp(4, 3, 2))
    run.step()


def agent(i):
    critics = Ensemble(Model(lambda self, x: self.f(x) * self.k, f=nn.Linear(4, 2), k=torch.randn(2)) for _ in range(2))
    return Model(lambda self, x: self.critics(x).sum(0), critics=critics)


@pytest.mark.parametrize("make", [adamw, OURS["sgd"]])
def test_an_ensemble_inside_the_members(make):
    run = Population(make, agent)
    run.step()
    run.select([3, 3, 1])
    run.step([2])
    run.refill(1, run.members[0])
    with pytest.raises(RuntimeError, match="outermost Ensemble"):
        run.model.critics.select_members([0])
    run.step()


@each_of_ours
def test_resuming_after_a_cut(make):
    run = Population(make, schedule=lambda o, i=None: lr_scheduler.CosineAnnealingWarmRestarts(o, 5))
    run.step([0, 3])
    run.freeze([1])
    run.select([3, 1, 3, 0])
    torch.save([x.state_dict() for x in (run.model, run.optimizer, run.scheduler)], file := io.BytesIO())
    run.model = Ensemble(mlp(4, 3, 2) for _ in range(4))
    run.optimizer = make(run.model)
    run.scheduler = run.schedule(run.optimizer)
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for new, state in zip((run.model, run.optimizer, run.scheduler), saved, strict=True):
        new.load_state_dict(state)
    run.step(times=2)


def test_a_compiled_step_follows_and_is_not_recorded_again_while_the_count_stays():
    twins = Twins(model=tiny())
    twins.edit(lambda run: setattr(run, "scheduler", lr_scheduler.ConstantLR(run.optimizer)))
    assert twins.train()
    twins.edit(lambda run: run.model.select_members([2, 2, 0], run.optimizer))
    twins.edit(lambda run: run.optimizer.set_hyperparameters(1, lr=0.5))
    assert twins.train(steps=1)
    twins.edit(lambda run: run.model.select_members([1, 2], run.optimizer))
    assert twins.train()
    source = nn.Linear(4, 2, bias=False)
    twins.edit(lambda run: run.model.load_member(0, source, optimizer=run.optimizer))
    assert twins.train()
    twins.edit(lambda run: run.model.select_members([1, 0]))
    with pytest.raises(RuntimeError, match="not passed"), slow_path_warnings():
        twins.steps[1](torch.randn(5, 4), torch.randn(5, 2))


def mixed(run):
    return optim.Adam([{"params": [*run.model.parameters(), torch.zeros(4, 2)], "stacked": True}], RATES)


def factored(run):
    optimizer = torch.optim.Adafactor(run.model.parameters())
    with slow_path_warnings(), pytest.warns(UserWarning, match="PerMember"):
        optimizer.step()
    run.model.load_state_dict(nn.ModuleList(run.members).state_dict())
    return optimizer


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda run: ([0, 4], run.optimizer), IndexError, "no member 4"),
        (lambda run: ([], run.optimizer), ValueError, "at least one"),
        (lambda run: (1, run.optimizer), TypeError, r"select_members\(\[1\]\)"),
        (lambda run: ([0.0], run.optimizer), TypeError, "by an int"),
        (lambda run: ([True, False], run.optimizer), IndexError, "mask of 2"),
        (lambda run: ([0], [run.optimizer, "adam"]), TypeError, "got a str"),
        (lambda run: ([0], run.optimizer, run.optimizers[0]), ValueError, "none of this ensemble's"),
        (lambda run: ([0], [run.optimizer, mixed(run)]), ValueError, r"\[4, 2\] that is not this ensemble's"),
        (lambda run: ([0], [run.optimizer, factored(run)]), TypeError, "'row_var'.*PerMember"),
    ],
)
def test_bad_input_changes_nothing(use, error, message):
    run = Population()
    run.step()
    arguments = use(run)
    with pytest.raises(error, match=message):
        run.model.select_members(*arguments)
    run.step()


def test_masks_slices_and_negative_numbers():
    run = Population()
    run.select([3, 0, 1], [-1, 0, 1])
    run.select([0, 2], torch.tensor([True, False, True]))
    run.select([1], slice(1, None))
    with pytest.raises(RuntimeError, match="on a subset"):
        run.model.subset([0]).select_members([0])


def test_ctrl_c_waits_until_all_has_been_moved():
    run, replace = Population(), selection._replace
    run.step()
    interrupting = mock.Mock(side_effect=lambda *args: replace(*args) or signal.raise_signal(signal.SIGINT))
    with mock.patch.object(selection, "_replace", interrupting), pytest.raises(KeyboardInterrupt):
        run.model.select_members([3, 2, 1, 0], run.optimizer)
    run.members.reverse(), run.optimizers.reverse()
    run.step()


def test_a_models_own_select_members_is_still_reached():
    class Chooser(nn.Linear):
        def select_members(self, x):
            return self(x) * 2

    members, x = [Chooser(4, 2) for _ in range(3)], torch.randn(6, 4)
    ensemble = Ensemble(members)
    for model in (ensemble, DataParallel(ensemble, ["cpu", "cpu"])):
        assert_same(model.select_members(x), loop(members, x) * 2)
    Ensemble.select_members(ensemble, [0])
    assert len(ensemble) == 1
    plain = Ensemble(nn.Linear(4, 2) for _ in range(3))
    plain.select_members = 7
    assert plain.select_members == plain.member(0).select_members == 7


RESTARTABLE = {
    **OURS,
    "torch's sgd": stock("SGD", momentum=0.9),
    "rmsprop": stock("RMSprop", momentum=0.5, centered=True),
    "adagrad": stock("Adagrad", initial_accumulator_value=0.1),
    "adadelta": stock("Adadelta"),
    "rprop": stock("Rprop"),
}


@pytest.mark.parametrize("make", RESTARTABLE.values(), ids=RESTARTABLE)
def test_a_member_that_diverged_starts_afresh(make):
    run = Population(make)
    run.model.get_parameter("2.bias").data[1] = run.members[1][2].bias.data[:] = torch.nan
    run.step(times=2)
    run.refill(1, mlp(4, 3, 2))
    run.step(times=3)
    assert all(parameter.isfinite().all() for parameter in run.model.parameters())


@each_of_ours
def test_a_refilled_member_loses_its_gradient_and_stays_frozen(make):
    run = Population(make)
    run.step()
    run.freeze([2])
    run.refill(1, mlp(4, 3, 2))
    run.refill(2, mlp(4, 3, 2))
    run.apply()
    run.step()
    run.unfreeze([2])
    run.step(times=2)


def test_a_refill_that_cannot_be_done_changes_nothing():
    run = Population(stock("Adam"))
    run.step()
    with pytest.raises(TypeError, match="one count of steps"):
        run.refill(1, mlp(4, 3, 2))
    run.step()
    run = Population()
    run.step()
    with pytest.raises(RuntimeError, match="size mismatch"):
        run.refill(1, mlp(4, 5, 2))
    run.apply()


def on_one_trunk(trains):
    trunk = nn.Linear(4, 3).requires_grad_(trains)
    members = [nn.Sequential(trunk, nn.Tanh(), nn.Linear(3, 2)) for _ in range(4)]
    return members, Ensemble(copy.deepcopy(members), shared=["0"])


@pytest.mark.parametrize("make", [adamw, sgd, adafactor])
def test_members_on_a_frozen_trunk(make):
    run = Population(make)
    run.members, run.model = on_one_trunk(False)
    run.optimizer, run.optimizers = make(run.model), list(map(make, run.members, range(4)))
    run.check = lambda: assert_same(run.model(x := torch.randn(3, 4)), loop(run.members, x))
    run.step([1, 2])
    run.freeze([1])
    run.select([2, 1, 2])
    run.backward()
    assert optim.clip_grad_norm_(run.model.parameters(), 1e9).shape == (3,)
    run.refill(0, run.members[1])
    with pytest.raises(ValueError, match=r"members share '0\.\w+'.*without the shared keys"):
        run.refill(2, nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 2)))
    run.model.load_member(2, {key: x for key, x in run.members[2].state_dict().items() if key.startswith("2")})
    run.step(times=2)


@pytest.mark.parametrize("own_group", [False, True])
def test_members_on_a_trunk_that_trains(own_group):
    members, ensemble = on_one_trunk(True)
    for refused in (adamw, adafactor, lambda model: one_rate(model).set_hyperparameters(0, lr=1)):
        with pytest.raises(ValueError, match=r"shared by all members.*of (their|its) own"):
            refused(ensemble)
    groups = [{"params": ensemble.get_submodule(name).parameters()} for name in "20"]
    ours, rates = optim.Adam(groups if own_group else ensemble.parameters(), 0.01), [0.01] * 4
    if own_group:
        ours.set_hyperparameters(3, lr=0.1)
        rates[3] = 0.1
    ours.freeze([0])
    theirs = [torch.optim.Adam(member[2].parameters(), rate) for member, rate in zip(members, rates, strict=True)]
    theirs[0] = torch.optim.Adam(members[0][0].parameters(), 0.01)  # In the place of the frozen member's.
    for turn in range(3):
        x = torch.randn(5, 4)
        for optimizer in (ours, *theirs):
            optimizer.zero_grad()
        (ensemble(x).square().sum() + loop(members, x).square().sum()).backward()
        for optimizer in (ours, *theirs):
            optimizer.step()
        if turn == 0:
            ensemble.select_members([3, 0], ours)
            members, theirs = [members[3], members[0]], [theirs[3], theirs[0]]
        assert_same(ensemble(x), loop(members, x))
    with pytest.raises(ValueError, match=r"their sum.*torch\.nn\.utils\.clip_grad_norm_"):
        optim.clip_grad_norm_(ensemble.parameters(), 1.0)


@pytest.mark.parametrize(
    "edit",
    [
        lambda run: run.model.select_members([1, 2, 0], run.optimizer),
        lambda run: run.optimizer.set_hyperparameters(0, lr=run.optimizer.get_hyperparameters(0)["lr"] / 2),
    ],
)
def test_an_edit_inside_a_compiled_step_happens_at_every_call(edit):
    def make_step(run):
        def step(x, y):
            loss = plain_step(run)(x, y)
            edit(run)
            return loss

        return step

    with slow_path_warnings():
        Twins(make_step, tiny()).train()


def test_one_optimizer_for_two_ensembles():
    both = [Ensemble(nn.Linear(4, 2) for _ in range(4)) for _ in range(2)]
    optimizer = optim.Adam([{"params": ensemble.parameters()} for ensemble in both], RATES)
    for ensemble in both:
        ensemble.select_members([3, 1], optimizer)
    assert [group["lr"] for group in optimizer.param_groups] == [RATES[3], RATES[1]] * 2
    scheduler = optim.ReduceLROnPlateau(optimizer)
    with pytest.raises(ValueError, match="this ensemble and of another"):
        both[0].select_members([1, 0], optimizer, scheduler)


def test_a_grad_scaler_goes_on_after_a_cut():
    torch.set_default_dtype(torch.float32)
    ensemble, scaler = Ensemble(nn.Linear(4, 2) for _ in range(4)), torch.amp.GradScaler("cpu")
    (optimizer := optim.SGD(ensemble.parameters(), RATES)).freeze([1])
    expected = ensemble.bias.detach()[[3, 1]] - torch.tensor([[2 * RATES[3]], [0]])
    for indices in ([3, 1, 0], [0, 1]):
        optimizer.zero_grad()
        scaler.scale(ensemble(torch.randn(4)).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        ensemble.select_members(indices, optimizer)
    assert_same(ensemble.bias.detach(), expected, 1e-6)


def test_generators_and_arrays_are_copied_with_their_member():
    def forward(self):
        return torch.rand((), generator=self.ours) * self.pythons.random() * float(self.array.sum())

    members = [
        Model(forward, ours=torch.Generator().manual_seed(i), pythons=random.Random(i), array=np.ones(2) + i)
        for i in range(3)
    ]
    ensemble = Ensemble(copy.deepcopy(members), fuse=False)
    for indices in ([1, 1, 2], [0], [0, 0]):
        ensemble.select_members(indices)
        members = [copy.deepcopy(members[i]) for i in indices]
        assert_same(ensemble(), loop(members))


def test_a_source_with_another_rate_is_reported():
    def make(rate):
        return nn.Sequential(nn.Linear(4, 2), nn.Dropout(rate))

    ensemble = Ensemble(map(make, (0.1, 0.2)))
    with pytest.warns(UserWarning, match=r"keeps 0.1 for '1.p', where the source has 0.7"):
        ensemble.load_member(0, make(0.7))
    ensemble.get_submodule("1").p = each([0.1, 0.7])
    ensemble.load_member(1, make(0.7))
    assert ensemble.member(1)[1].p == 0.7
