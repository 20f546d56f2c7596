"""torch's own optimizers and clipping on an ensemble: each is right, or warns at the user's line."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grads_with_norm_, get_total_norm  # Before any Ensemble exists.

import abreast
from abreast import Ensemble
from abreast._explain import report

from helpers.members import assert_members_match, mlp
from helpers.twins import assert_same

pytestmark = pytest.mark.usefixtures("float64")


@pytest.fixture(autouse=True)
def _not_yet_warned(monkeypatch):
    monkeypatch.setattr(report, "_warned", set())


def backward(model):
    loss = model(torch.ones(2, 3)).sub(1).square().sum()
    loss.backward()
    return loss


def with_gradients(count=3):
    backward(ensemble := Ensemble(mlp(3, 2) for _ in range(count)))
    return ensemble


CLIPS = {
    "clip": lambda model: clip_grad_norm_(model.parameters(), 0.1),
    "one tensor": lambda model: clip_grad_norm_(next(model.parameters()), 0.1),
    "norm": lambda model: get_total_norm(tensors=(p.grad for p in model.parameters())),
    "scale": lambda model: clip_grads_with_norm_(model.parameters(), 0.1, torch.tensor(5.0)),
}


@pytest.mark.parametrize("name", CLIPS)
def test_stock_clipping_warns_once_and_does_what_it_did(name):
    ensemble, plain = with_gradients(), nn.ParameterList()
    for parameter in ensemble.parameters():
        plain.append(parameter.detach().clone())
        plain[-1].grad = parameter.grad.clone()
    with pytest.warns(UserWarning, match=r"one norm for all members.*abreast\.optim\.clip_grad_norm_") as caught:
        results = [CLIPS[name](ensemble) for _ in range(2)]
    assert [warning.filename for warning in caught] == [__file__]
    assert_same(results, [CLIPS[name](plain) for _ in range(2)], 0)
    assert_same([p.grad for p in ensemble.parameters()], [p.grad for p in plain], 0)


def reassigned(ensemble):
    ensemble.load_state_dict(copy.deepcopy(ensemble.state_dict()), assign=True)
    return ensemble


@pytest.mark.parametrize("change", [copy.deepcopy, lambda e: pickle.loads(pickle.dumps(e)), reassigned])
def test_copies_and_new_parameters_are_watched_too(change):
    backward(ensemble := change(with_gradients()))
    with pytest.warns(UserWarning, match="one norm for all members"):
        clip_grad_norm_(ensemble.parameters(), 0.1)


class Learner(nn.Linear):
    def learn(self):
        backward(self)
        norm = clip_grad_norm_(self.parameters(), 0.1)
        torch.optim.Adafactor(self.parameters()).step()
        return norm


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.filterwarnings("ignore::abreast._explain.report.SlowPathWarning")
def test_a_members_own_method_may_use_any_tool(fuse):
    members = [Learner(3, 2) for _ in range(3)]
    ensemble = Ensemble(members, fuse=fuse)
    assert_same(ensemble.learn(), torch.stack([member.learn() for member in members]))
    assert_same(ensemble.weight, torch.stack([member.weight for member in members]))


def test_nothing_warns_where_nothing_is_mixed():
    ensemble, lone = with_gradients(), with_gradients(1)
    backward(member := ensemble.member(0))
    nn.utils.clip_grad_value_(ensemble.parameters(), 0.1)
    for model in (member, lone):
        assert clip_grad_norm_(model.parameters(), 0.1) > 0.1
        torch.optim.Adafactor(model.parameters()).step()
    type("Renamed", (torch.optim.AdamW,), {})(ensemble.parameters()).step()
    torch.utils.swap_tensors(nn.Parameter(torch.ones(2)), member[0].bias)  # It refuses a tensor with weak references.


class Lars(torch.optim.SGD):
    def step(self, closure):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad *= parameter.detach().norm() / parameter.grad.norm()
        super().step()


@pytest.mark.parametrize("kind", [torch.optim.Adafactor, torch.optim.LBFGS, torch.optim.Muon, Lars])
def test_an_optimizer_that_may_mix_members_warns_once_and_steps(kind):
    ensemble = with_gradients()
    bias = ensemble.get_parameter("0.bias")
    optimizer, before = kind([bias]), bias.detach().clone()
    with pytest.warns(UserWarning, match=rf"{kind.__name__} holds.*mixes the members.*abreast\.optim") as caught:
        optimizer.step(lambda: backward(ensemble))
        optimizer.step(lambda: backward(ensemble))
    assert [warning.filename for warning in caught] == [__file__]
    assert not torch.equal(bias, before)


class Normalised(torch.optim.Optimizer):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.sub_(parameter.grad / parameter.grad.norm())


def test_a_compiled_step_warns_as_it_is_traced_and_stays_one_graph():
    leaf = abreast.split(torch.ones(4, 2), ["cpu", "cpu"]).requires_grad_()  # So that its patches are there too.
    leaf.sum().backward()
    abreast.ModelParallel(nn.Linear(2, 2), {"": "sim:0"})(torch.ones(2))  # And the hook that moves optimizers' state.
    assert clip_grad_norm_(leaf, 1.0).item() == pytest.approx(8**0.5)
    ensemble = with_gradients()
    optimizer = Normalised(parameters := list(ensemble.parameters()), {})
    torch.compiler.reset()
    step = torch.compile(lambda: (clip_grad_norm_(parameters, 0.1), optimizer.step()), backend="eager", fullgraph=True)
    with pytest.warns(UserWarning, match="one norm for all"), pytest.warns(UserWarning, match="Normalised holds"):
        step()
    optimizer.zero_grad()
    backward(ensemble)
    with torch.compiler.set_stance("fail_on_recompile"):
        step()


@pytest.mark.parametrize(
    ("name", "settings"), [("SGD", {"momentum": 0.9}), ("SGD", {"weight_decay": 0.1}), ("Adam", {}), ("RMSprop", {})]
)
@pytest.mark.parametrize("closure", [None, "positional", "keyword"])
def test_a_stock_optimizer_that_would_change_absent_members_warns(name, settings, closure):
    ensemble = Ensemble(mlp(3, 2) for _ in range(3))
    optimizer = getattr(torch.optim, name)(ensemble.parameters(), **settings)

    def step(*subsets):
        def gradients():
            optimizer.zero_grad()
            return [backward(ensemble.subset(chosen)) for chosen in subsets]

        if closure is None:
            return gradients(), optimizer.step()
        return optimizer.step(gradients) if closure == "positional" else optimizer.step(closure=gradients)

    assert len(step([0, 1], [2])) == 2
    with pytest.warns(UserWarning, match=rf"took no part.*{name}.*abreast\.optim") as caught:
        step([0, 2])
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
def test_a_stock_optimizer_that_leaves_absent_members_alone_is_silent(name):
    members = [mlp(3, 2) for _ in range(3)]
    ensemble = Ensemble(members)
    ours, theirs = (getattr(torch.optim, name)(model.parameters()) for model in (ensemble, nn.ModuleList(members)))
    for chosen in ([0, 2], [1], [0, 1, 2]):
        for optimizer, models in (ours, [ensemble.subset(chosen)]), (theirs, [members[i] for i in chosen]):
            optimizer.zero_grad()
            for model in models:
                backward(model)
            optimizer.step()
    assert_members_match(ensemble, members)
