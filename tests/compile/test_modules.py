"""A compiled call, which the caller differentiates."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast
from abreast import DataParallel
from abreast._compile import backends

from helpers.members import Model, mlp
from helpers.steps import WARM_UP, cnn, counting_replays, each_once, ensemble, slow_path_warnings
from helpers.twins import assert_same, probe

pytestmark = pytest.mark.usefixtures("float64")


def run_twins(model, use, compile=lambda model: abreast.compile(model, backend="eager"), steps=WARM_UP + 1):
    """`use(model, x)` leaves equal results, gradients and buffers. Returns how many calls the last use replayed."""
    twin, compiled = copy.deepcopy(model), compile(model)
    for step in range(steps):
        outcomes, x = [], torch.randn(5, 4)
        for each, call in ((twin, twin), (model, compiled)):
            each.zero_grad()
            leaf = x.clone().requires_grad_()
            with torch.random.fork_rng([]), counting_replays() as replays:
                torch.manual_seed(step)
                result = use(call, leaf * 1)
            outcomes.append([result, leaf.grad, each.state_dict(), [p.grad for p in each.parameters()]])
        assert_same(outcomes[1], outcomes[0])
    return replays()


def once(model, x):
    probe(y := model(x)).backward()
    return y


def twice(model, x):
    y = model(x)
    y.mul_(2)
    probe(model(x * y.sum())).backward()


def without_gradients(model, x):
    with torch.no_grad():
        first = model(x)
    with torch.inference_mode():
        return first, model(x).clone()


def retains(model, x):
    loss = probe(model(x))
    loss.backward(retain_graph=True)
    loss.backward()


def dropping():
    return nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Tanh(), nn.Linear(8, 2))


MODELS = {"plain": cnn, "Ensemble": lambda: ensemble(cnn), "DataParallel": lambda: DataParallel(cnn(), ["cpu"] * 2)}
MODELS["dropout"] = lambda: ensemble(dropping)


#: How many calls each makes.
USES = {once: 1, twice: 2, without_gradients: 2, retains: 1}


@pytest.mark.parametrize(("name", "use"), each_once(MODELS, USES))
def test_forward_and_backward(name, use):
    assert run_twins(MODELS[name](), use) == USES[use]


@pytest.mark.parametrize("name", MODELS)
def test_a_gradient_penalty_after_the_call_was_compiled(name):
    calls = iter([False] * 2 * WARM_UP + [True] * 6)

    def use(model, x):
        y = model(x * model(x).mean())  # The argument itself comes from the weights.
        (slope,) = torch.autograd.grad(probe(y), x, create_graph=next(calls), retain_graph=True)
        (probe(y) + slope.square().sum()).backward()

    with slow_path_warnings() as caught:
        run_twins(MODELS[name](), use, steps=WARM_UP + 3)
    assert len(caught) == 1 and "create_graph=True. Compile the whole step" in str(caught[0].message)


def test_the_results_that_the_caller_uses_are_learnt():
    def forward(self, x):
        return {"first": self.first(x), "unused": (self.second(x) * 0).log(), "count": len(x)}

    def use(model, x):
        probe(model(x)["first"]).backward()

    assert run_twins(Model(forward, first=mlp(4, 2), second=mlp(4, 2)), use, steps=WARM_UP + 3) == 1


def test_a_weight_that_is_changed_before_backward_raises_as_in_torch():
    model = abreast.compile(mlp(4, 4, 2), backend="eager")
    for _ in range(WARM_UP):
        loss = model(torch.randn(5, 4)).sum()
    with torch.no_grad():
        model[2].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def in_place(model):
    model.compile()
    return model


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo reads it of any argument.
@pytest.mark.parametrize(("name", "compile"), each_once(["Ensemble", "DataParallel"], [torch.compile, in_place]))
def test_torch_compile_leads_here(name, compile, monkeypatch):
    monkeypatch.setattr(backends, "can_compile", lambda devices: False)
    model = MODELS[name]()
    assert run_twins(model, once, compile) == 1
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        other.zero_grad()
        once(other, torch.randn(5, 4))
        assert all(parameter.grad is not None for parameter in other.parameters())


def test_the_compiled_module_shares_all_with_the_original():
    model = ensemble(cnn)
    compiled = abreast.compile(model, backend="eager").eval()
    assert isinstance(compiled, abreast.Ensemble) and not model.training and len(compiled) == len(model)
    assert list(map(id, compiled.parameters())) == list(map(id, model.parameters()))
    assert list(compiled.state_dict()) == list(model.state_dict())
    x = torch.randn(5, 4)
    assert_same(compiled.subset([1])(x), model(x)[[1]])
    for other in (copy.deepcopy(compiled), pickle.loads(pickle.dumps(compiled))):
        with counting_replays() as replays:
            for _ in range(WARM_UP):
                assert_same(other(x), model(x))
        assert replays() and other.get_parameter("1.weight") is not model.get_parameter("1.weight")


@pytest.mark.parametrize("wrap", [abreast.Ensemble, lambda members: DataParallel(members[0], ["cpu"] * 2)])
def test_a_compiled_module_inside_a_wrapper(wrap):
    members, x = [mlp(4, 4, 2) for _ in range(2)], torch.randn(5, 4)
    model = wrap([abreast.compile(member, backend="eager") for member in members])
    assert_same(model(x), wrap(members)(x))


def test_one_tensor_may_be_given_twice():
    model = Model(lambda self, x, y: self.f(x) * y.sum(), f=mlp(4, 2))
    assert run_twins(model, lambda model, x: probe(model(x, x)).backward()) == 1


def with_features():
    def forward(self, x):
        features = self.second(early := self.first(x.tanh())).tanh()
        return self.third(features + early).sin(), features, early

    return Model(forward, first=nn.Linear(4, 4), second=nn.Linear(4, 4), third=nn.Linear(4, 2))


def hooks_features(y, features, early):
    features.register_hook(torch.tanh)
    probe(y).backward()


def retains_features(y, features, early):
    early.retain_grad()
    (probe(y) + features.square().sum()).backward()
    return early.grad


def differentiates_by_features(y, features, early):
    return torch.autograd.grad(probe(y), [features, early])


@pytest.mark.parametrize("ask", [hooks_features, retains_features, differentiates_by_features])
@pytest.mark.parametrize("wrap", [lambda make: make(), ensemble, lambda make: DataParallel(make(), ["cpu"] * 2)])
def test_a_result_has_the_gradient_of_those_that_were_computed_from_it(wrap, ask):
    uses = iter([lambda y, *_: probe(y).backward()] * 2 * (WARM_UP - 1) + [ask] * 2)
    assert run_twins(wrap(with_features), lambda model, x: next(uses)(*model(x)), steps=WARM_UP) == 1


def test_the_gradients_of_the_weights_alone_need_no_eager_call():
    def use(model, x):
        return torch.autograd.grad(probe(model(x)[0]), list(model.parameters()))

    assert run_twins(with_features(), use) == 1


def test_an_argument_that_backward_does_not_need_may_be_written():
    def forward(self, x):
        (y := self.f(x.tanh())).register_hook(lambda grad: grad / (1 + grad.norm()))
        return y

    def use(model, x):
        y = model(x)
        x.detach().add_(1)
        probe(y).backward()

    assert run_twins(DataParallel(Model(forward, f=nn.Linear(4, 2)), ["cpu"] * 2), use) == 1


def test_an_argument_may_be_written_before_a_pass_that_was_not_recorded():
    def use(model, x):
        results = model(x)
        x.mul_(2)
        probe(results).backward()

    assert run_twins(with_features(), use, steps=WARM_UP + 2) == 1


def test_results_that_share_no_graph_may_each_have_a_pass():
    def use(model, x):
        for y in model(x.detach()):
            probe(y).backward()

    model = Model(lambda self, x: (self.actor(x), self.critic(x)), actor=mlp(4, 2), critic=mlp(4, 1))
    with slow_path_warnings() as caught:
        run_twins(model, use)
    assert len(caught) == 1 and "in several passes. Compile the whole step" in str(caught[0].message)


def test_a_call_that_runs_again_does_not_count_its_writes_twice():
    def forward(self, x):
        self.f.weight.detach().clamp_(min=-0.3)
        return self.f(x).sin()

    calls = iter([False] * 2 * (WARM_UP - 1) + [True] * 2)

    def use(model, x):
        (slope,) = torch.autograd.grad(probe(y := model(x)), x, create_graph=next(calls), retain_graph=True)
        (probe(y) + slope.square().sum()).backward()

    assert run_twins(Model(forward, f=nn.Linear(4, 2)), use, steps=WARM_UP) == 1


def test_a_pass_that_was_not_recorded_raises_if_a_weight_has_changed():
    model = abreast.compile(with_features(), backend="eager")
    for _ in range(WARM_UP):
        _, features, _ = model(torch.randn(5, 4))
    with torch.no_grad():
        model.first.bias.add_(1)
    with pytest.raises(RuntimeError, match=r"shape \[4\] that it read has changed since. Run backward before"):
        features.sum().backward()


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -torch.clamp(grad, max=1) * (ctx.scale if isinstance(ctx.scale, float) else 1), None


def test_a_backward_function_of_tensors_and_constants_is_replayed():
    assert run_twins(Model(lambda self, x: Reverse.apply(self.f(x), 0.5), f=mlp(4, 2)), once) == 1


def test_a_hook_with_an_effect_sees_each_true_gradient_and_no_other():
    def forward(self, x):
        (y := self.f(x)).register_hook(lambda grad: self.log.append(grad))
        return y.sin()

    def use(model, x):
        once(model, x)
        return model.log

    model = Model(forward, f=mlp(4, 2))
    model.log = []
    with slow_path_warnings() as caught:
        assert run_twins(model, use) == 0
    assert len(caught) == 1 and "backward pass runs <lambda>" in str(caught[0].message)


def test_a_call_inside_a_checkpoint_runs_eagerly():
    with slow_path_warnings() as caught:
        assert run_twins(dropping(), lambda model, x: once(partial(checkpoint, model, use_reentrant=False), x)) == 0
    assert len(caught) == 1 and "Put the checkpoint, or the hooks, inside" in str(caught[0].message)


def test_a_result_may_be_written_while_another_models_result_has_a_hook():
    held = abreast.DataParallel(nn.Linear(4, 4), ["cpu"] * 2)(torch.randn(4, 4))
    held.register_hook(lambda grad: None)
    assert run_twins(MODELS["Ensemble"](), twice) == USES[twice]
