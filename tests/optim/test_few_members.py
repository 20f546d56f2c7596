"""A step of a few members touches only their rows, and is right whatever else has been done to the gradients."""

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import abreast
from abreast import Ensemble, _torch, optim
from abreast._stacked import absence

from helpers.members import assert_members_match, mlp
from helpers.populations import Population, adafactor, adamw, one_rate, sgd
from helpers.steps import Twins, loss_of
from helpers.twins import assert_same

pytestmark = pytest.mark.usefixtures("float64")

each_optimizer = pytest.mark.parametrize("make", [adamw, sgd, one_rate, adafactor])


def clip(run):
    limits = [0.1, 0.2, 50.0, 0.3]
    expected = [nn.utils.clip_grad_norm_(m.parameters(), limit) for m, limit in zip(run.members, limits, strict=True)]
    assert_same(optim.clip_grad_norm_(run.model.parameters(), limits), torch.stack(expected))


@each_optimizer
@pytest.mark.parametrize("kernel", [True, False])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_subsets_that_change_accumulate_and_are_clipped(make, kernel, set_to_none, monkeypatch):
    if not kernel:
        monkeypatch.setattr(abreast._kernels.native, "library_if_any", lambda: None)  # As on a GPU.
    run = Population(make)
    for passes in ([[3, 1]], [[3, 1]], [[0]], [[2], [1, 2]], [[1]], [[0, 1, 2]], [None], [[2]]):
        run.zero_grad(set_to_none)
        for chosen in passes:
            run.backward(chosen)
        clip(run)
        assert_members_match(run.model, run.members)
        run.apply()


WRITES = {
    "an operator": lambda p: p.grad[0].fill_(1),
    ".data": lambda p: p.grad.data[0].fill_(1),
    "NumPy": lambda p: p.grad.numpy()[0].fill(1),
    "another tensor": lambda p: setattr(p.grad, "data", p.grad.index_fill(0, torch.tensor(0), 1)),
}


@each_optimizer
@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_another_members_row_counts_for_that_step_alone(make, write):
    run = Population(make)
    run.step([2])
    run.zero_grad()
    run.backward([2])
    for parameter, own in zip(run.model.parameters(), run.members[0].parameters(), strict=True):
        WRITES[write](parameter)
        own.grad = torch.ones_like(own)
    clip(run)
    run.apply()
    run.step([2])
    assert_members_match(run.model, run.members)


@pytest.mark.parametrize("keep", [lambda x: x, torch.Tensor.detach, lambda x: x[2], lambda x: x.untyped_storage()])
def test_a_gradient_that_the_user_keeps_is_not_overwritten(keep):
    run = Population()
    run.step([2])
    kept = keep(run.model.get_parameter("2.bias").grad)
    before = kept.tolist()
    run.step([2], times=2)
    assert kept.tolist() == before


def test_hooks_and_autograd_grad_get_dense_gradients():
    run, seen = Population(), []
    parameter, x = run.model.get_parameter("2.bias"), torch.randn(3, 4)
    run.step([2])
    first, second = (torch.autograd.grad(run.model.subset([i])(x).sum(), parameter)[0] for i in (0, 1))
    assert [first[:, 0].tolist(), second[:, 0].tolist()] == [[3, 0, 0, 0], [0, 3, 0, 0]]
    run.apply()
    parameter.register_hook(lambda grad: seen.append(grad.layout))
    run.step([2], [1])
    assert seen == [torch.strided] * 2


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("zeroed", [True, False])
def test_gradients_that_are_assigned_from_autograd_grad(fuse, zeroed):
    run, x = Population(fuse=fuse), torch.randn(3, 4)
    parameters = list(run.model.parameters())

    def gradients(chosen):
        return torch.autograd.grad((run.model if chosen is None else run.model.subset(chosen))(x).sum(), parameters)

    run.step([0, 1])
    for chosen, later, added in (([2], [0], []), (None, [1], []), ([3], None, []), ([1], [1], [2])):
        for model in [*run.members, *[run.model] * zeroed]:
            model.zero_grad()
        grads, _ = gradients(chosen), gradients(later)
        for parameter, grad in zip(parameters, grads, strict=True):
            parameter.grad = grad / 2
        for index in chosen or range(4):
            (run.members[index](x).sum() / 2).backward()
        if added:
            run.backward(added)
        run.apply()


def test_a_gradient_of_negative_zero_from_autograd_grad_is_a_gradient():
    run = Population(member=lambda i: nn.Linear(4, 2))
    run.step([0])
    run.zero_grad()
    for model in (run.model, *run.members):
        (model.bias.grad,) = torch.autograd.grad((model.bias * -0.0).sum(), model.bias)
    run.apply()


def test_memory_that_torch_cannot_mark_stays_unsealed():
    _torch.seal(foreign := torch.from_numpy(torch.ones(3).numpy()))
    _torch.seal(own := torch.ones(3))
    assert [_torch.is_sealed(foreign), _torch.is_sealed(own)] == [False, True]


@pytest.mark.parametrize("fuse", [True, False])
def test_several_calls_and_a_penalty_in_one_pass(fuse):
    run, x = Population(fuse=fuse), torch.randn(3, 4)
    for penalised in (False, True, False):
        run.zero_grad()
        unused = run.model.subset([0])(x)
        loss = run.model.subset([3, 1])(x).sum() + run.model.subset([1])(x * 2).sum()
        (loss + (run.model.get_parameter("0.bias").square().sum() if penalised else 0)).backward()
        (run.members[3](x).sum() + run.members[1](x).sum() + run.members[1](x * 2).sum()).backward()
        for member in run.members if penalised else ():
            member[0].bias.square().sum().backward()
        assert_members_match(run.model, run.members)
        run.apply()
    assert unused.requires_grad


@pytest.mark.parametrize("kind", [optim.AdamW, optim.SGD])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_the_other_rows_are_never_made_or_read_again(kind, set_to_none):
    ensemble, x = Ensemble(mlp(4, 3, 2) for _ in range(16)), torch.randn(3, 4)
    optimizer, subset, storages = kind(ensemble.parameters(), 0.1, weight_decay=0.1), ensemble.subset([9, 2]), []
    for _ in range(3):
        optimizer.zero_grad(set_to_none)
        (subset(x).sum() + subset(x).sum()).backward()
        subset(x).sum().backward()
        optim.clip_grad_norm_(ensemble.parameters(), 1.0)
        optimizer.step()
        assert all(map(absence.sealed, ensemble.parameters()))
        storages.append([StorageWeakRef(parameter.grad.untyped_storage()) for parameter in subset.parameters()])
    assert storages[0] == storages[2]

    class Whole(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if any(isinstance(x, torch.Tensor) and x.ndim > 1 and len(x) == 16 for x in args):
                names.add(func.__name__.partition(".")[0])
            return func(*args, **kwargs or {})

    names = set()
    with Whole():
        optim.clip_grad_norm_(ensemble.parameters(), 1.0)
        optimizer.step()
    assert names == {"index_select", "index_copy_"}


@pytest.mark.parametrize("meddles", [False, True])
def test_under_compile(meddles):
    def make_step(run):
        def step(x, y):
            run.optimizer.zero_grad()
            loss_of(run.model.subset([2]), x, y).backward()
            if meddles:
                run.model.weight.grad.data[0] += 1
            optim.clip_grad_norm_(run.model.parameters(), 0.5)
            run.optimizer.step()

        return step

    twins = Twins(make_step, Ensemble(nn.Linear(4, 2) for _ in range(3)))
    assert twins.train()
    twins.edit(lambda run: run.optimizer.set_hyperparameters(2, lr=0.3))
    assert twins.train(steps=1)
