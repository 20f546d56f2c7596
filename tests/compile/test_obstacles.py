"""What cannot be replayed runs eagerly, is right, and is reported once, with the user's line and a repair."""

import inspect
import itertools
import random
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Normal
from torch.utils.checkpoint import checkpoint

import abreast

from helpers.members import mlp
from helpers.steps import WARM_UP, Twins, batch, loss_of, slow_path_warnings, tiny

pytestmark = pytest.mark.usefixtures("float64")


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.1)


def counts(run, x):
    run.calls += 1
    return x * run.calls


def assigns_data(run, x):
    run.buffer.data = run.buffer + 1
    return x * run.buffer


def draws_twice(run, x):
    return checkpoint(nn.functional.dropout, x * run.model[0].bias[0], use_reentrant=False)


CAUSES = {
    "branch": (lambda run, x: x if run.model(x).sum() > 0 else -x, "value reaches Python. Use torch.where"),
    "item": (lambda run, x: x * x.max().item(), "value reaches Python"),
    "tolist": (lambda run, x: x * x.tolist()[0][0], "value reaches Python"),
    "mapped tolist": (lambda run, x: x * next(map(torch.Tensor.tolist, [x]))[0][0], "value reaches Python"),
    "tensor of tensors": (lambda run, x: x * torch.tensor([x[0, 0]]), "tensors in a list. Use torch.stack"),
    "mask": (lambda run, x: x * x[x > 0].sum(), "depends on a tensor's values. Keep the shape fixed"),
    "distribution": (
        lambda run, x: Normal(run.model(x)[:, :1] + x, 1, validate_args=True).rsample(),
        "Pass validate_args=False",
    ),
    "numpy": (lambda run, x: torch.from_numpy(np.tanh(x.numpy())), "to NumPy"),
    "random": (lambda run, x: x * random.random(), "Draw from torch's default generator"),
    "numpy.random": (lambda run, x: x * np.random.rand(), "generator of Python or NumPy"),
    "generator": (lambda run, x: x * torch.rand(4, generator=run.generator), "torch.Generator"),
    "seed": (lambda run, x: torch.manual_seed(3) and x * torch.rand(4), "seeds a random generator"),
    "checkpoint": (draws_twice, "checkpoint of code with dropout"),
    "iterator": (lambda run, x: x * next(run.counter), "iterator 'counter'"),
    "clock": (lambda run, x: x * (time.time() > 0), "calls time"),
    "print": (lambda run, x: print("step") or x, "calls print"),
    "counter": (counts, "changes 'calls'"),
    "append": (lambda run, x: run.log.append(x.sum()) or x, "changes 'log'"),
    "data": (assigns_data, "changes the .data of a tensor in 'buffer'"),
}


@pytest.mark.parametrize("name", CAUSES)
def test_an_obstacle_before_backward(name):
    cause, message = CAUSES[name]

    def make_step(run):
        run.calls, run.counter, run.generator, run.buffer = 0, itertools.count(), torch.Generator(), torch.ones(4)

        def step(x, y, seed):
            run.optimizer.zero_grad()
            loss_of(run.model, cause(run, x), y).backward()
            run.optimizer.step()

        return step

    twins = Twins(make_step, mlp(4, 2), sgd)
    for index, step in enumerate(twins.steps):
        twins.steps[index] = lambda *args, step=step: (random.seed(args[2]), np.random.seed(args[2]), step(*args))
    with slow_path_warnings() as caught:
        assert sum(twins.step(*batch(), seed) for seed in range(12)) == 0
        with abreast.explain() as report:
            twins.step(*batch(), 0)
    (warning,), (fallback,) = caught, report.fallbacks
    assert message in str(warning.message) and message in fallback.how
    assert (warning.filename, warning.lineno) == (fallback.file, fallback.line)
    if name not in ("numpy.random", "checkpoint"):  # These show only as a statement of the step itself ends.
        lines, first = inspect.getsourcelines(cause)
        assert warning.filename == __file__ and first <= warning.lineno < first + len(lines)


def returns_an_item(run):
    def step(x, y):
        run.optimizer.zero_grad()
        loss = loss_of(run.model, x, y)
        loss.backward()
        run.optimizer.step()
        return {"loss": loss.item()}

    return step


def logs(run):
    total = 0.0

    def step(x, y, number=0, *more, **options):
        nonlocal total
        scale = 2
        run.optimizer.zero_grad()
        with torch.autocast("cpu", enabled=False):
            loss = sum(loss_of(run.model, x * scale, y) for _ in range(2))
        loss.backward()
        run.optimizer.step()
        total += loss.item()
        if number % 2:
            run.log.append([total * scale for _ in x])
        return total, number, more, options

    return step


def appends(run):
    def step(x, y):
        run.optimizer.zero_grad()
        (loss := loss_of(run.model, x, y)).backward()
        run.optimizer.step()
        run.log.append(loss.detach())

    return step


def schedules(run):
    scheduler = torch.optim.lr_scheduler.ExponentialLR(run.optimizer, 0.5)

    def step(x, y):
        run.optimizer.zero_grad()
        loss_of(run.model, x, y).backward()
        run.optimizer.step()
        scheduler.step()
        return run.optimizer.param_groups[1]["lr"]

    return step


@pytest.mark.parametrize("make_step", [returns_an_item, logs, appends, schedules])
def test_the_last_lines_may_log_and_cost_nothing(make_step):
    twins, numbers = Twins(make_step, tiny()), itertools.count()
    assert twins.train(lambda: (*batch(), next(numbers), 7) if make_step is logs else batch())
    assert twins.train(lambda: (*batch(), next(numbers), 8) if make_step is logs else batch(), steps=2)


def test_a_step_that_depends_on_the_loss_is_replayed_up_to_there():
    def make_step(run):
        def step(x, y):
            run.optimizer.zero_grad()
            (loss := loss_of(run.model, x, y)).backward()
            if loss < 10:
                run.optimizer.step()

        return step

    twins = Twins(make_step)
    with slow_path_warnings() as caught:
        assert twins.train() and twins.step(batch()[0], 100 * batch()[1])
    assert len(caught) == 1 and "the last lines of step" in str(caught[0].message)


def test_a_backward_pass_that_only_some_steps_take():
    def make_step(run):
        def step(x, y):
            loss = loss_of(run.model, x, y)
            if loss > 100:
                loss.backward()

        return step

    twins = Twins(make_step)
    assert twins.train() and twins.step(batch()[0], 100 * batch()[1])


def test_a_hook_with_an_effect_fires_at_every_step():
    twins = Twins(model=mlp(4, 2), optimizer=sgd)
    assert twins.train()
    twins.edit(lambda run: run.model[0].weight.register_hook(lambda grad: run.log.append(grad.sum())))
    with slow_path_warnings() as caught:
        assert not twins.train()
    assert len(caught) == 1 and len(twins.runs[1].log) == WARM_UP


def test_a_grad_scaler_steps_eagerly_after_a_replayed_backward_pass():
    def make_step(run):
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)

        def step(x, y):
            run.optimizer.zero_grad()
            with torch.autocast("cpu", torch.half):
                loss = loss_of(run.model, x.float(), y.float())
            scaler.scale(loss).backward()
            scaler.unscale_(run.optimizer)
            nn.utils.clip_grad_norm_(run.model.parameters(), 1.0)
            scaler.step(run.optimizer)
            scaler.update()

        return step

    with slow_path_warnings():
        assert Twins(make_step, mlp(4, 2).float(), sgd).train(steps=WARM_UP + 2)
