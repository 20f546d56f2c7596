"""`PerMember`, the plateau scheduler and a member's hyperparameters, against the loop."""

import copy
import threading

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from abreast import Ensemble, optim

from helpers.members import mlp
from helpers.populations import RATES, Population, adafactor, adamw, normed, one_rate, per_member
from helpers.steps import Twins, slow_path_warnings, tiny
from helpers.twins import assert_same

pytestmark = pytest.mark.usefixtures("float64")


def muon(member, i):
    matrices, others = ([p for p in member.parameters() if (p.ndim == 2) is wanted] for wanted in (True, False))
    return [torch.optim.Muon(matrices, RATES[i]), torch.optim.AdamW(others, 0.01)]


def of_any_kind(member, i):
    kind = [torch.optim.RMSprop, torch.optim.Adagrad, torch.optim.NAdam, torch.optim.Adafactor][i]
    return kind(member.parameters(), RATES[i])


class Assigning(torch.optim.SGD):
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            parameter.data = parameter.data - 0.1 * parameter.grad.sign() if parameter.grad is not None else parameter


@pytest.mark.parametrize("make", [muon, of_any_kind, lambda member, i: Assigning(member.parameters())])
def test_each_member_follows_its_own_path(make):
    run = Population(per_member(make))
    run.step(times=2)
    run.step([3, 1])
    run.freeze([0])
    run.select([3, 0, 1, 1])
    run.step([0], [1, 2])
    run.refill(2, mlp(4, 3, 2))
    saved = run.optimizer.state_dict()
    run.optimizer = optim.PerMember(run.model, make)
    run.optimizer.load_state_dict(saved)
    run.step()
    run.model, run.optimizer = copy.deepcopy((run.model, run.optimizer))
    run.unfreeze([1])
    run.step()


def test_schedulers_on_the_whole_and_on_one_members_own():
    run = Population(adafactor, schedule=lambda o, i=None: lr_scheduler.CosineAnnealingWarmRestarts(o, 4))
    run.step(times=2)
    run.select([2, 2, 0])
    run.step(times=2)
    run = Population(adafactor)
    schedulers = [lr_scheduler.ExponentialLR(x, 0.5) for x in (run.optimizer.optimizers[1], run.optimizers[1])]
    for _ in range(2):
        run.step()
        [scheduler.step() for scheduler in schedulers]
    assert run.optimizer.param_groups[1]["lr"] == RATES[1] / 4


def test_it_follows_a_move_of_the_ensemble():
    run = Population(per_member(lambda member, i: torch.optim.SGD(member.parameters(), RATES[i])))
    run.model.float().double()
    for member in run.members:
        member.float().double()
    run.step()


def lbfgs(member, i):
    return torch.optim.LBFGS(member.parameters(), max_iter=2 + i, line_search_fn="strong_wolfe" if i % 2 else None)


def closure_of(model, optimizer, x, calls):
    def closure():
        calls.append(threading.current_thread())
        optimizer.zero_grad()
        losses = model(x).sub(x[:, :2]).square().mean((-1, -2))
        losses.sum().backward()
        return losses

    return closure


@pytest.mark.parametrize("make", [lbfgs, of_any_kind])
def test_one_call_of_the_closure_serves_all_members(make):
    run, x = Population(per_member(make), normed), torch.randn(9, 4)
    for indices in (None, [3, 3, 0]):
        indices and run.select(indices)
        ours, theirs = [], [[] for _ in run.members]
        losses = run.optimizer.step(closure_of(run.model, run.optimizer, x, ours))
        loop = zip(run.members, run.optimizers, theirs, strict=True)
        assert_same(losses, torch.stack([own.step(closure_of(member, own, x, calls)) for member, own, calls in loop]))
        run.check()
        assert ours == max(theirs, key=len)


def test_a_closure_that_fails_or_returns_one_loss():
    run, threads = Population(per_member(lbfgs)), threading.active_count()
    closure = closure_of(run.model, run.optimizer, torch.randn(9, 4), [])
    with pytest.raises(ValueError, match=r"shape \[\].*return losses, of shape \[4\]"):
        run.optimizer.step(lambda: closure().sum())
    with pytest.raises(ZeroDivisionError):
        run.optimizer.step(lambda: 1 / 0)
    run.check()
    assert threading.active_count() == threads


def test_under_compile_the_passes_are_replayed_and_the_steps_run_eagerly():
    twins = Twins(model=tiny())
    twins.edit(lambda run: setattr(run, "optimizer", optim.PerMember(run.model, of_any_kind)))
    with slow_path_warnings():
        assert twins.train()
        twins.edit(lambda run: run.model.select_members([2, 2, 1], run.optimizer))
        twins.edit(lambda run: run.optimizer.freeze([0]))
        assert twins.train()


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda e: optim.PerMember(e.parameters(), lbfgs), TypeError, "Ensemble itself"),
        (lambda e: optim.PerMember(e.subset([0]), lbfgs), ValueError, "whole Ensemble"),
        (lambda e: optim.PerMember(e, torch.optim.Adam), TypeError, "lambda member, i"),
        (lambda e: optim.PerMember(e, lambda m, i: None), TypeError, "returned None"),
        (lambda e: optim.PerMember(e, lambda m, i: lbfgs(e, i)), ValueError, "not that member's"),
        (lambda e: optim.PerMember(e, lambda m, i: [lbfgs(m, i), lbfgs(m, i)]), ValueError, "Two optimizers"),
        (lambda e: optim.PerMember(e, lbfgs).load_state_dict(adamw(e).state_dict()), ValueError, "for 0 members"),
        (lambda e: optim.PerMember(e, lbfgs).load_state_dict(adafactor(e).state_dict()), ValueError, "Adafactor"),
        (lambda e: adafactor(e).load_state_dict(adafactor(wider()).state_dict()), ValueError, "of the shapes"),
        (lambda e: optim.ReduceLROnPlateau(torch.optim.Adam(e.parameters())), TypeError, "one learning rate"),
        (lambda e: optim.ReduceLROnPlateau(adamw(e)).step(torch.tensor(1.0)), ValueError, "each of the 4 members"),
        (lambda e: adamw(e).unfreeze([4]), IndexError, "no member 4"),
        (lambda e: adamw(e).get_hyperparameters(4), IndexError, "no member 4"),
        (lambda e: adamw(e).get_hyperparameters(0, group=1), IndexError, "no group 1"),
        (lambda e: adamw(e).set_hyperparameters(0, rate=1), ValueError, "no hyperparameter 'rate'.*lr"),
        (lambda e: adamw(e).set_hyperparameters(0, amsgrad=True), ValueError, "no hyperparameter 'amsgrad'"),
        (lambda e: adamw(e).set_hyperparameters(0, lr=-1), ValueError, "at least 0"),
        (lambda e: adamw(e).set_hyperparameters(0, lr=RATES), ValueError, "one lr"),
        (lambda e: two_groups(e).set_hyperparameters(0, weight_decay=1), ValueError, "group=0"),
        (lambda e: optim.Adam(e.parameters(), fused=True, foreach=True), RuntimeError, "cannot both"),
    ],
)
def test_bad_input(use, error, message):
    with pytest.raises(error, match=message):
        use(Ensemble(nn.Linear(4, 2) for _ in range(4)))


def test_a_group_that_is_added_to_one_members_optimizer_is_refused():
    optimizer = optim.PerMember(wider(), lambda member, i: torch.optim.SGD([member.weight]))
    optimizer.optimizers[1].add_param_group({"params": [torch.zeros(1)]})
    with pytest.raises(RuntimeError, match="gained or lost a group"):
        optimizer.step()


def wider():
    return Ensemble(nn.Linear(4, 3) for _ in range(4))


def two_groups(model, i=None):
    biases, others = ([p for n, p in model.named_parameters() if ("bias" in n) is wanted] for wanted in (True, False))
    groups = [{"params": others}, {"params": biases, "weight_decay": 0.0}]
    return (optim if i is None else torch.optim).AdamW(groups, 0.01, weight_decay=0.1)


@pytest.mark.parametrize("make", [two_groups, per_member(two_groups)])
def test_reading_and_setting_a_members_hyperparameters(make):
    run = Population(make, schedule=lambda o, i=None: lr_scheduler.LambdaLR(o, lambda step: 0.9**step))
    run.step()
    plain = copy.deepcopy(run.optimizer.state_dict())
    assert run.optimizer.get_hyperparameters(2)["weight_decay"] == [0.1, 0.0]
    assert run.optimizer.state_dict()["param_groups"] == plain["param_groups"]
    run.optimizer.set_hyperparameters(2, lr=0.2, initial_lr=0.3, betas=(0.5, 0.6))
    run.optimizer.set_hyperparameters(2, group=0, weight_decay=0.5)
    for group in run.optimizers[2].param_groups:
        group.update(lr=0.2, initial_lr=0.3, betas=(0.5, 0.6))
    run.optimizers[2].param_groups[0]["weight_decay"], run.schedulers[2].base_lrs = 0.5, [0.3, 0.3]
    assert [run.optimizer.get_hyperparameters(i)["lr"] for i in (1, 2)] == [0.01 * 0.9, 0.2]
    run.step(times=2)
    run.select([2, 1, 0, 2])
    assert run.optimizer.get_hyperparameters(3, group=0)["weight_decay"] == 0.5
    saved = run.optimizer.state_dict(), run.scheduler.state_dict()
    run.optimizer = make(run.model)
    run.scheduler = run.schedule(run.optimizer)
    run.optimizer.load_state_dict(saved[0])
    run.scheduler.load_state_dict(saved[1])
    run.step(times=2)
    run.optimizer.load_state_dict(plain)
    assert run.optimizer.get_hyperparameters(3, group=0)["weight_decay"] == 0.1


@pytest.mark.parametrize("make", [adamw, one_rate, two_groups, adafactor])
def test_the_plateau_scheduler_watches_each_members_own_loss(make):
    run, settings = Population(make, lambda i: nn.Linear(4, 2)), {"factor": 0.5, "patience": 1, "cooldown": 1}
    ours = optim.ReduceLROnPlateau(run.optimizer, min_lr=0.004, **settings)
    theirs = [lr_scheduler.ReduceLROnPlateau(each, min_lr=0.004, **settings) for each in run.optimizers]
    for turn in range(12):
        run.step()
        ours.step(losses := torch.rand(len(theirs)) - 0.2 * turn * (torch.arange(len(theirs)) == 1))
        [scheduler.step(loss) for scheduler, loss in zip(theirs, losses, strict=True)]
        if turn == 5:
            run.select(indices := [1, 3, 3])
            states = [theirs[i].state_dict() for i in indices]
            theirs = list(map(lr_scheduler.ReduceLROnPlateau, run.optimizers))
            [new.load_state_dict(state) for new, state in zip(theirs, states, strict=True)]
            state, ours = ours.state_dict(), optim.ReduceLROnPlateau(run.optimizer)
            ours.load_state_dict(state)
    assert ours.best == [scheduler.best for scheduler in theirs]
    assert len({run.optimizer.get_hyperparameters(i)["lr"] for i in range(3)}) > 1
    run.refill(1, nn.Linear(4, 2))
    assert [best == torch.inf for best in ours.best] == [False, True, False]


@pytest.mark.parametrize("name", ["Adam", "AdamW", "SGD"])
@pytest.mark.parametrize("option", ["fused", "foreach"])
def test_torchs_choice_of_kernel_is_accepted(name, option):
    def make(model, i=None):
        return getattr(optim if i is None else torch.optim, name)(model.parameters(), 0.1, **{option: True})

    Population(make).step(times=2)


class Sharpness(torch.optim.SGD):
    """As SAM, it reads the gradients that it finds, and clears them itself before it calls the closure."""

    @torch.no_grad()
    def step(self, closure):
        before = {parameter: parameter.clone() for parameter in self.param_groups[0]["params"]}
        for parameter in before:
            parameter.data = parameter + parameter.grad
        self.zero_grad()
        torch.enable_grad()(closure)()
        for parameter, old in before.items():
            parameter.copy_(old - 0.1 * parameter.grad)


def test_an_optimizer_that_works_before_it_calls_the_closure():
    run, x = Population(per_member(lambda member, i: Sharpness(member.parameters()))), torch.randn(6, 4)
    for model, optimizer in zip([run.model, *run.members], [run.optimizer, *run.optimizers], strict=True):

        def closure(model=model):
            model(x).square().sum().backward()

        for _ in range(2):
            optimizer.zero_grad()
            closure()
            optimizer.step(closure)
    run.check()


def test_a_members_own_optimizer_cannot_be_stepped_by_hand():
    with pytest.raises(RuntimeError, match="on the PerMember"):
        adafactor(wider()).optimizers[0].step()
