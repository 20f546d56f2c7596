"""Branches on the data and on the number of the step, which are replayed though they differ from call to call."""

import sys

import pytest
import torch

import abreast
from abreast._compile.case import Case

from helpers.members import mlp
from helpers.steps import WARM_UP, Twins, batch, counting_replays, loss_of, plain_step, slow_path_warnings
from helpers.twins import assert_same

pytestmark = pytest.mark.usefixtures("float64")
step = 0


def twins_of(make_step):
    return Twins(make_step, mlp(4, 2), lambda parameters: torch.optim.SGD(parameters, 0.1))


def test_each_side_of_a_branch_on_the_data_is_replayed_with_its_own_guards():
    def make_step(run):
        def scaled(x):
            return x * run.scale

        run.scale = 2
        return lambda x, y: plain_step(run)(x if (x > 0).all() else scaled(x), y)

    def positive():
        return [x.abs() for x in batch()]

    twins = twins_of(make_step)
    assert twins.train(positive) and twins.train(batch)
    assert all(twins.step(*make()) for make in (positive, batch, batch, positive))
    twins.edit(lambda run: setattr(run, "scale", 3))
    assert twins.step(*positive()) and not twins.step(*batch())


def test_an_assertion_about_the_data_still_raises():
    def look_up(table, ids):
        assert (ids < len(table)).all() and not torch.equal(table[ids], 0 * ids), "No such id."
        return table[ids]

    compiled, table = abreast.compile(look_up, backend="eager"), torch.arange(4)
    with counting_replays() as replays:
        for _ in range(WARM_UP):
            assert_same(compiled(table, ids := torch.randint(1, 4, (3,))), ids)
    for wrong in (0, 9):
        with pytest.raises(AssertionError, match="No such id"):
            compiled(table, torch.full((3,), wrong))
    assert replays() >= 2


def test_a_dry_run_does_not_enter_a_branch_with_an_effect():
    def make_step(run):
        def step(x, y):
            if x.isnan().any():
                return run.log.append(len(run.log))
            return plain_step(run)(x, y)

        return step

    twins = twins_of(make_step)
    for index in range(2 * WARM_UP):
        x, y = batch()
        replayed = twins.step(x * torch.nan if index in (2, 8) else x, y)
    assert replayed and twins.runs[1].log == [0, 1]


def test_a_dry_run_that_ends_early_leaves_nothing_half_done():
    def make_step(run):
        run.depths = []

        def step(x, y):
            before = loss_of(run.model, x, y) * (run.model.training + len(run.depths))
            before.backward()
            run.model.eval().requires_grad_(False)
            run.depths.append(None)
            torch.set_grad_enabled(False)
            after = loss_of(run.model, x if (x > 0).all() else -x, y)
            torch.set_grad_enabled(True)
            run.depths.pop()
            run.model.train().requires_grad_()
            return before.detach(), after

        return step

    twins = twins_of(make_step)
    for index in range(2 * WARM_UP):
        twins.edit(lambda run: run.model.zero_grad())
        x, y = batch()
        replayed = twins.step(x.abs() if index == 2 else x, y)
    assert replayed


@pytest.mark.parametrize(
    "condition", [lambda x: x.mul_(-1).sum() > 0, lambda x: torch.rand(()) > 0.5], ids=["write", "draw"]
)
def test_a_condition_that_cannot_be_computed_ahead(condition):
    twins = twins_of(lambda run: lambda x, y: plain_step(run)(x if condition(x) else 2 * x, y))
    with slow_path_warnings() as caught:
        assert not any(twins.step(*batch()) for _ in range(WARM_UP))
    assert len(caught) == 1 and "value reaches Python" in str(caught[0].message)


def test_branches_that_go_either_way_are_not_recorded_for_ever(monkeypatch):
    def function(x):
        return sum(i * row if row > 0 else -row for i, row in enumerate(x))

    compiled, prepared, prepare = abreast.compile(function, backend="eager"), [], Case.prepare
    monkeypatch.setattr(Case, "prepare", lambda *args: prepared.append(None) or prepare(*args))
    with slow_path_warnings() as caught:
        for x in torch.randn(100, 8):
            assert_same(compiled(x), function(x))
    assert len(prepared) < 16 and len(caught) == 1


def logs_by_an_argument(run):
    def train(x, y, number):
        loss = plain_step(run)(x, y)
        if number % 10 == 9:
            run.log.append(loss.item())

    return train


def logs_by_a_global(run):
    def log(loss):
        if step % 10 == 9:
            run.log.append(loss.item())

    def train(x, y, _):
        run.optimizer.zero_grad()
        (loss := loss_of(run.model, x, y)).backward()
        run.optimizer.step()
        log(loss)

    return train


def returns_the_rate(run):
    def train(x, y, _):
        loss = plain_step(run)(x, y)
        return loss, run.optimizer.param_groups[0]["lr"]

    return train


@pytest.mark.parametrize("make_step", [logs_by_an_argument, logs_by_a_global, returns_the_rate])
def test_the_last_lines_may_read_what_changes_at_every_step(make_step, monkeypatch):
    twins, replayed = twins_of(make_step), []
    for number in range(21):
        monkeypatch.setattr(sys.modules[__name__], "step", number)
        twins.edit(lambda run, number=number: run.optimizer.param_groups[0].update(lr=0.1 / (1 + number)))
        replayed.append(twins.step(*batch(), number))
    assert all(replayed[8:]), replayed


def accumulates_by_a_flag(run):
    def train(x, y, is_last):
        loss_of(run.model, x, y).backward()
        if is_last:
            run.optimizer.step()
            run.optimizer.zero_grad()

    return train


def accumulates_by_a_number(run):
    def train(x, y, number):
        loss_of(run.model, x, y).backward()
        if number % 3 == 2:
            run.optimizer.step()
            run.optimizer.zero_grad()

    return train


def test_gradients_accumulate_over_calls():
    twins = twins_of(accumulates_by_a_flag)
    assert all([twins.step(*batch(), number % 3 == 2) for number in range(15)][-3:])
    twins = twins_of(accumulates_by_a_number)
    assert all([twins.step(*batch(), number) for number in range(18)][-3:])
