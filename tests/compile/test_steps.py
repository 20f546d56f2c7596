"""Training steps as users write them, replayed."""

import copy
import dataclasses
import pickle
import threading
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast
from abreast import DataParallel, Ensemble, ModelParallel, each, optim

from helpers.members import Model, mlp
from helpers.steps import WARM_UP, N, Twins, batch, cnn, counting_replays, each_once, ensemble, loss_of, plain_step
from helpers.twins import assert_same, sim

pytestmark = pytest.mark.usefixtures("float64")
stock_adam = partial(torch.optim.Adam, lr=0.01, eps=1e-3)
stock_sgd = partial(torch.optim.SGD, lr=0.1)

OPTIMIZERS = {
    "Adam": partial(optim.Adam, lr=[0.1, 0.2, 0.3], betas=([0.9, 0.8, 0.7], 0.99), weight_decay=[0, 0.1, 0.2]),
    "AdamW": partial(optim.AdamW, lr=0.01, amsgrad=True, maximize=True),
    "SGD": partial(optim.SGD, lr=[0.1, 0.2, 0.3]),
    "momentum": partial(optim.SGD, lr=0.1, momentum=[0.9, 0.5, 0], dampening=0.1),
    "torch Adam": partial(torch.optim.Adam, lr=0.01, weight_decay=0.1, amsgrad=True),
    "torch AdamW": partial(torch.optim.AdamW, lr=0.01, foreach=True),
    "torch fused": partial(torch.optim.Adam, lr=0.01, fused=True),
    "torch tensor lr": lambda parameters: torch.optim.Adam(parameters, torch.tensor(0.01)),
    "torch SGD": partial(torch.optim.SGD, lr=0.1, weight_decay=0.1),
    "torch dampened": partial(torch.optim.SGD, lr=0.1, momentum=0.9, dampening=0.2),
    "torch Nesterov": partial(torch.optim.SGD, lr=0.1, momentum=0.9, nesterov=True, maximize=True),
    "torch RMSprop": partial(torch.optim.RMSprop, lr=0.01),
    "torch Adagrad": partial(torch.optim.Adagrad, lr=0.01),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers(name):
    assert Twins(model=ensemble(lambda: mlp(4, 2)), optimizer=OPTIMIZERS[name]).train()


class Reader(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn, self.out = kind(2, 6, batch_first=True), nn.Linear(6, 2)

    def forward(self, x):
        return self.out(self.rnn(x.view(-1, 2, 2))[0][:, -1])


def encoder():
    layer = nn.TransformerEncoderLayer(2, 1, 8, dropout=0.1, batch_first=True)
    return nn.Sequential(nn.Unflatten(1, (2, 2)), layer, nn.Flatten(), nn.Linear(4, 2))


def classifier(self, x):
    ids = (x > 0).long().sum(1)
    return self.f(F.one_hot(ids, 5).to(x.dtype)) + self.table(ids)


MEMBERS = {
    "cnn": cnn,
    "dropout": lambda: nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 2)),
    "lstm": partial(Reader, nn.LSTM),
    "gru": partial(Reader, nn.GRU),
    "encoder": encoder,
    "ids": lambda: Model(classifier, f=nn.Linear(5, 2), table=nn.Embedding(5, 2)),
    "noise": lambda: Model(lambda self, x: self.f(x + torch.randn(4) * torch.tensor(0.5)), f=nn.Linear(4, 2)),
    "checkpoint": lambda: Model(lambda self, x: checkpoint(self.f, x, use_reentrant=False), f=mlp(4, 4, 2)),
}
WRAPPERS = {
    "plain": lambda make: make(),
    "Ensemble": ensemble,
    "DataParallel": lambda make: DataParallel(make(), ["cpu"] * 3),
    "DataParallel(Ensemble)": lambda make: DataParallel(ensemble(make), ["cpu"] * 2),
}


@pytest.mark.parametrize(("name", "wrapper"), each_once(MEMBERS, [*reversed(WRAPPERS)]))
def test_models(name, wrapper):
    assert Twins(model=WRAPPERS[wrapper](MEMBERS[name]), optimizer=stock_sgd).train()


SPREAD = {
    "DataParallel": lambda: DataParallel(cnn(), sim(3)),
    "sharded": lambda: DataParallel(cnn(), sim(2), shard=True),
    "ModelParallel": lambda: ModelParallel(cnn(), {"": 0, "5": 1}),
    "micro-batches": lambda: ModelParallel(mlp(4, 8, 2), {"": 0, "2": 1}, microbatches=2),
    "replicas": lambda: ModelParallel(cnn(), {"": 0, "5": 1}, replicas=2, microbatches=2),
    "cut": lambda: ModelParallel(cnn(), abreast.Plan({"": 0, "5": 1}, cuts={"5.weight": sim(3)}), replicas=2),
    "piped dropout": lambda: ModelParallel(MEMBERS["dropout"](), {"": 0, "1": 1, "2": 1}, microbatches=2),
    "Ensemble": lambda: ensemble(cnn).to(sim(1)[0]),
    "loop": lambda: Ensemble([cnn() for _ in range(N)], fuse=False).to(sim(1)[0]),
    "dropout": lambda: DataParallel(MEMBERS["dropout"](), sim(3)),
    "placed dropout": lambda: ModelParallel(MEMBERS["dropout"](), {"": 0, "1": 1, "2": 1}),
}


@pytest.mark.parametrize("name", SPREAD)
def test_simulated_devices(name):
    optimizer = stock_adam if name == "micro-batches" else stock_sgd  # Adam's counts must move to the devices.
    assert Twins(model=SPREAD[name](), optimizer=optimizer).train(lambda: [x.to(sim(1)[0]) for x in batch()])


def clips(run):
    def step(x, y):
        run.optimizer.zero_grad(set_to_none=False)
        loss_of(run.model, x, y).backward()
        norms = optim.clip_grad_norm_(run.model.parameters(), [0.1, 0.2, 5.0])
        run.optimizer.step()
        return {"norms": norms, "all": [norms.sum(), 3, None]}

    return step


def accumulates(run):
    def step(x, y):
        for rows in (slice(0, 2), slice(2, 5)):
            loss_of(run.model, x[rows], y[rows]).backward()
        run.optimizer.step()
        run.optimizer.zero_grad()

    return step


def only_differentiates(run):
    return lambda x, y: loss_of(run.model, x, y).backward()


def penalises(run):
    def step(x, y):
        run.optimizer.zero_grad()
        xs = x.expand(N, *x.shape).clone().requires_grad_()
        (slope,) = torch.autograd.grad(run.model(each(xs)).sum(), xs, create_graph=True)
        (slope.square().mean() + loss_of(run.model, x, y)).backward()
        run.optimizer.step()

    return step


def follows(run):
    target = copy.deepcopy(run.model).requires_grad_(False)

    def step(x, y):
        loss = plain_step(run)(x, y + target(x).mean(0))
        for old, new in zip(target.parameters(), run.model.parameters(), strict=True):
            old.data.lerp_(new.data, 0.5)
        return loss.detach(), target.get_parameter("0.weight")

    return step


def takes_a_closure(run):
    def step(x, y):
        def closure():
            run.optimizer.zero_grad()
            (loss := loss_of(run.model, x, y)).backward()
            return loss

        return run.optimizer.step(closure)

    return step


def trains_a_subset(run):
    def step(x, y):
        run.optimizer.zero_grad()
        loss_of(run.model.subset([2, 0]), x, y).backward()
        run.optimizer.step()

    return step


def writes_to_its_argument(run):
    return lambda x, y: plain_step(run)(x.mul_(2), y)


def toggles_eval(run):
    def step(x, y):
        run.model.eval()
        with torch.no_grad():
            before = loss_of(run.model, x, y)
        run.model.train()
        return before, plain_step(run)(x, y)

    return step


def logs_a_norm_with_its_graph(run):
    def step(x, y):
        plain_step(run)(x, y)
        return run.model.get_parameter("0.weight").square().sum()

    return step


STEPS = [clips, accumulates, only_differentiates, penalises, follows, takes_a_closure, trains_a_subset]
STEPS += [writes_to_its_argument, toggles_eval, logs_a_norm_with_its_graph]


@pytest.mark.parametrize("make_step", STEPS)
def test_steps(make_step):
    assert Twins(make_step, optimizer=OPTIMIZERS["SGD"]).train(steps=WARM_UP + 1)


def test_stock_clipping_and_a_closure_on_a_plain_model():
    def make_step(run):
        def closure(x, y):
            run.optimizer.zero_grad()
            (loss := loss_of(run.model, x, y)).backward()
            nn.utils.clip_grad_norm_(run.model.parameters(), 0.1)
            return loss

        return lambda x, y: run.optimizer.step(partial(closure, x, y))

    assert Twins(make_step, mlp(4, 8, 2), stock_adam).train()


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    scale: float


def test_arguments_in_containers():
    def make_step(run):
        return lambda batch, *, rest: plain_step(run)(each(batch.x * batch.scale), rest["y"][0])

    twins = Twins(make_step, optimizer=stock_sgd)
    with counting_replays() as replays:
        for scale in [2.0] * WARM_UP + [3.0] * WARM_UP:
            given = Batch(torch.randn(N, 5, 4), scale), {"y": [torch.randn(5, 2)]}
            expected, actual = (step(given[0], rest=given[1]) for step in twins.steps)
            assert_same(actual, expected)
    assert replays() >= 4


def test_a_result_is_not_overwritten_by_the_next_step():
    twins = Twins()
    twins.train()
    kept = [twins.result, *(parameter.grad for parameter in twins.runs[1].model.parameters())]
    copies = [each.detach().clone() for each in kept]
    assert twins.step(*batch())
    assert_same(kept, copies)


def test_draws_are_fresh_independent_and_repeat_under_a_seed():
    model = ensemble(lambda: nn.Sequential(nn.Dropout(0.5)))
    draw = abreast.compile(lambda x: model(x), backend="eager")
    with counting_replays() as replays:
        *_, first, second = (draw(torch.ones(200)) for _ in range(WARM_UP + 1))
        torch.manual_seed(1)
        seeded = draw(torch.ones(200))
    torch.manual_seed(1)
    assert replays() >= 3 and torch.equal(seeded, model(torch.ones(200)))
    assert not torch.equal(first, second) and not torch.equal(first[0], first[1])


class Trainer:
    def __init__(self, model):
        self.model, self.optimizer, self.history = model, stock_adam(model.parameters()), []

    @abreast.compile(backend="eager")
    def step(self, x, y):
        """One step."""
        return plain_step(self)(x, y)


def test_a_decorated_method_serves_each_object_and_ignores_what_it_does_not_read():
    trainers = [Trainer(mlp(4, 2)) for _ in range(2)]
    twins = copy.deepcopy(trainers)
    with counting_replays() as replays:
        for _ in range(WARM_UP + 1):
            for trainer, twin in zip(trainers, twins, strict=True):
                given = batch()
                trainer.history.append(trainer.step(*given))
                assert_same(trainer.history[-1], plain_step(twin)(*given))
    assert replays() >= 4 and Trainer.step.__doc__ == "One step."


@abreast.compile(backend="eager")
def double(x):
    return 2 * x


def test_compiled_functions_nest_and_are_pickled():
    outer = abreast.compile(lambda x: double(x) + 1, backend="eager")
    with counting_replays() as replays:
        for x in torch.randn(WARM_UP, 3):
            assert_same(outer(x), 2 * x + 1)
    assert replays() >= 2 and pickle.loads(pickle.dumps(double)) is double


def test_threads_share_a_compiled_function():
    model, failures = ensemble().requires_grad_(False), []
    predict = abreast.compile(lambda x: model(x), backend="eager")

    xs = torch.randn(20, 5, 4)

    def work():
        failures.extend(x for x in xs if not torch.allclose(predict(x), model(x)))

    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not failures


def test_an_error_is_the_eager_one_and_the_step_goes_on_working():
    twins = Twins()
    assert twins.train()
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        twins.steps[1](torch.randn(5, 3), torch.randn(5, 2))
    assert twins.train()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: abreast.compile(torch.ones(2)), TypeError, "got a Tensor. Pass the function itself"),
        (lambda: abreast.compile(print, backend="fast"), ValueError, "'inductor', 'eager', but is 'fast'"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_result_that_is_held_from_another_model_is_no_obstacle():
    other = Model(lambda self, x: (self.f(x), self.g.weight, self.g.bias), f=nn.Linear(4, 4), g=nn.Linear(4, 4))
    held = DataParallel(other, sim(2), shard=True)(torch.randn(4, 4))
    assert Twins().train()
    del held
