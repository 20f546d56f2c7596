"""What a compiled function keeps alive, and what an error or Ctrl-C leaves behind."""

import gc
import sys
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import abreast
from abreast._compile import dry_run, observer, trial

from helpers.members import mlp
from helpers.steps import (
    WARM_UP,
    Twins,
    batch,
    counting_replays,
    ensemble,
    loss_of,
    plain_step,
    slow_path_warnings,
    tiny,
)
from helpers.twins import assert_same

pytestmark = pytest.mark.usefixtures("float64")
MODELS = {"plain": lambda: mlp(4, 4, 2), "Ensemble": ensemble}


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def train(model, optimizer, x, y):
    optimizer.zero_grad()
    (loss := loss_of(model, x, y)).backward()
    optimizer.step()
    return loss


@pytest.mark.parametrize("name", MODELS)
def test_a_model_that_was_an_argument_is_freed(name):
    step, model = abreast.compile(train, backend="eager"), MODELS[name]()
    optimizer, weight = torch.optim.SGD(model.parameters(), 0.1, 0.9), weakref.ref(next(model.parameters()))
    with counting_replays() as replays:
        for _ in range(WARM_UP):
            step(model, optimizer, *batch())
    del model, optimizer
    gc.collect()
    assert replays() and weight() is None


def test_a_model_that_was_replaced_is_freed():
    run = SimpleNamespace(model=mlp(4, 2))
    step, weight = abreast.compile(lambda x: run.model(x), backend="eager"), weakref.ref(run.model[0].weight)
    for _ in range(WARM_UP):
        step(batch()[0])
    run.model = mlp(4, 2)
    step(batch()[0])
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("compiles_the_step", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_no_batch_and_no_gradient_outlives_its_step(name, compiles_the_step, no_collector):
    model = MODELS[name]()
    run = SimpleNamespace(model=model if compiles_the_step else abreast.compile(model, backend="eager"))
    run.optimizer = torch.optim.SGD(model.parameters(), 0.1)
    step = abreast.compile(plain_step(run), backend="eager") if compiles_the_step else plain_step(run)
    losses, references = [], []
    for _ in range(WARM_UP + 1):
        x, y = batch()
        losses.append(step(x, y))
        references.append([weakref.ref(x), weakref.ref(next(model.parameters()).grad)])
    assert [[each() is not None for each in pair] for pair in references[:-1]] == [[False, False]] * WARM_UP


@pytest.mark.parametrize("bad", range(5))
def test_a_bad_batch_raises_at_any_call_and_the_others_are_replayed(bad):
    def make_step(run):
        return lambda ids, y: plain_step(run)(ids, y)

    twins = Twins(make_step, nn.Embedding(3, 2), lambda parameters: torch.optim.SGD(parameters, 0.1))
    for index in range(WARM_UP + 3):
        for step in twins.steps if index == bad else ():
            with pytest.raises(IndexError):
                step(torch.full((5,), 7), batch()[1])
        replayed = twins.step(torch.randint(3, (5,)), batch()[1])
    assert replayed


def factor(matrix):
    try:
        return torch.linalg.cholesky(matrix)
    except RuntimeError:
        return torch.linalg.cholesky(matrix + 10 * torch.eye(2))


@pytest.mark.parametrize("signs", [[1] * WARM_UP + [-1, 1], [-1] * WARM_UP + [1, -1]], ids=["later", "at first"])
def test_an_error_that_depends_on_values_is_caught_by_the_function(signs):
    compiled = abreast.compile(factor, backend="eager")
    with slow_path_warnings() as caught:
        for sign in signs:
            assert_same(compiled(sign * torch.eye(2)), factor(sign * torch.eye(2)))
    assert len(caught) == 1 and "such as cholesky_ex" in str(caught[0].message)


def python_state():
    patched = nn.Module.__call__, nn.Module.__getattr__, torch.fx._symbolic_trace.is_fx_symbolic_tracing()
    modes = abreast._torch.mode_stacks(), torch.is_grad_enabled(), torch.autograd.is_multithreading_enabled()
    return patched, modes, gc.isenabled(), sys.getprofile(), sys.gettrace(), torch._guards.TracingContext.try_get()


@pytest.mark.parametrize("phase", ["observe", "record", "trial", "compare"])
def test_ctrl_c_leaves_a_step_applied_once_or_not_at_all(phase, monkeypatch):
    owner, name = {
        "observe": (observer.Observer, "_reach"),
        "record": (dry_run.DryRun, "_outputs"),
        "trial": (trial.Trial, "outcome"),
        "compare": (trial.Trial, "agree"),
    }[phase]

    def interrupt(*_):
        raise KeyboardInterrupt

    twins, before = Twins(model=tiny()), python_state()
    twins.train(steps=1 if phase == "observe" else 2)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, name, interrupt)
        twins.steps[1](*(given := batch()))
    assert python_state() == before
    if phase == "compare":
        twins.steps[0](*given)
    assert twins.train()
