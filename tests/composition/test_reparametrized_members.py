"""Pruning, the norms and parametrizations, applied to members that are stacked already."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from abreast import DataParallel, Ensemble, ModelParallel
from abreast._explain import report

from helpers.composition import N, check, rows
from helpers.members import Model, loop, mlp
from helpers.twins import assert_same, sim

pytestmark = [
    pytest.mark.usefixtures("float64"),
    pytest.mark.filterwarnings("ignore:`torch.nn.utils.weight_norm` is deprecated"),
]


class Square(nn.Module):
    def forward(self, weight):
        return weight * weight


def on_layers(change):
    return lambda module: change(module) if isinstance(module, nn.Linear) else None


def by_magnitude(layer):
    prune.l1_unstructured(layer, "weight", 0.5)


def by_a_mask(layer):
    prune.custom_from_mask(layer, "weight", layer.weight > 0)


def unprune(layer):
    prune.remove(layer, "weight")


def square(name):
    return lambda layer: parametrize.register_parametrization(layer, name, Square())


def unparametrize(layer):
    parametrize.remove_parametrizations(layer, "weight")


#: By name: changes that follow each other.
CHANGES = {
    "prune": [by_magnitude, by_magnitude, by_magnitude, unprune],
    "mask": [by_a_mask, unprune],
    "prune rows": [lambda layer: prune.ln_structured(layer, "weight", 0.5, 2, 0)],
    "weight norm": [parametrizations.weight_norm, square("bias"), square("weight"), unparametrize],
    "older weight norm": [nn.utils.weight_norm, nn.utils.remove_weight_norm],
    "spectral norm": [parametrizations.spectral_norm, unparametrize],
    "older spectral norm": [nn.utils.spectral_norm, nn.utils.remove_spectral_norm],
    "no bias": [lambda layer: layer.register_parameter("bias", None)],
}
WRAPPERS = {
    "alone": lambda ensemble: ensemble,
    "split": lambda ensemble: DataParallel(ensemble, ["cpu", "cpu"]),
    "placed": lambda ensemble: ModelParallel(ensemble, {"": 0, "2": 1}),
}


def nets():
    return [mlp(4, 4, 2) for _ in range(N)]


def apply_to_both(model, members, function):
    for modules in [model], members:
        torch.manual_seed(0)
        for module in modules:
            module.apply(function).zero_grad()


@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.parametrize("before", [0, 1], ids=["all after stacking", "the first before stacking"])
def test_apply_changes_each_member_by_itself(name, before):
    members, changes = nets(), list(map(on_layers, CHANGES[name]))
    for member, change in itertools.product(members, changes[:before]):
        member.apply(change)
    ensemble = Ensemble(members)
    for change in changes[before:]:
        apply_to_both(ensemble, members, change)
        check(ensemble, members, rows(4), slow=None)
        assert list(ensemble.state_dict()) == list(members[0].state_dict())
        x = rows(4)
        assert_same(copy.deepcopy(ensemble).member(1)(x), copy.deepcopy(ensemble)(x)[1])


@pytest.mark.parametrize("change", [by_magnitude, parametrizations.weight_norm])
@pytest.mark.parametrize("way", ["split", "placed"])
def test_apply_under_another_wrapper(way, change):
    members = nets()
    model = WRAPPERS[way](Ensemble(members))
    check(model, members, rows(4))
    apply_to_both(model, members, on_layers(change))
    check(model, members, rows(4))
    assert way == "split" or {str(p.device) for p in model.parameters()} == set(sim(2))


@pytest.mark.parametrize("change", [by_magnitude, parametrizations.weight_norm])
def test_apply_reaches_members_inside_members(change):
    critics = [nets(), nets()]
    ensemble = Ensemble(Model(lambda self, x: self.critics(x), critics=Ensemble(own)) for own in critics)
    apply_to_both(ensemble, [*critics[0], *critics[1]], on_layers(change))
    x = rows(4)
    assert_same(ensemble(x), torch.stack([loop(own, x) for own in critics]))


@pytest.mark.parametrize(
    ("change", "name"), [(by_magnitude, "0.weight_orig"), (square("weight"), "0.parametrizations.weight.original")]
)
def test_an_optimizer_still_has_the_weight(change, name):
    ensemble = Ensemble(nets())
    weight = ensemble.get_parameter("0.weight")
    assert ensemble.apply(on_layers(change)).get_parameter(name) is weight


def test_apply_swaps_a_layer():
    members = nets()
    ensemble = Ensemble(members)
    apply_to_both(ensemble, members, lambda m: m.add_module("1", nn.PReLU()) if isinstance(m, nn.Sequential) else None)
    check(ensemble, members, rows(4))


def in_the_first_member(change):
    calls = itertools.count()
    return on_layers(lambda layer: change(layer) if next(calls) < 2 else None)


def wraps_a_layer(module):
    if isinstance(module, nn.Sequential):
        module[0] = nn.Sequential(module[0], nn.Tanh())


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda e: e.subset([0, 2]).apply(on_layers(by_magnitude)), "subset alone. Call apply on the whole"),
        (lambda e: e.apply(in_the_first_member(by_magnitude)), "another way for each member"),
        (lambda e: e.apply(in_the_first_member(parametrizations.weight_norm)), "another way for each member"),
        (lambda e: e.apply(wraps_a_layer), r"holds an existing one.*member\(i\)"),
    ],
)
def test_a_change_that_cannot_be_stacked_is_refused_and_leaves_the_ensemble_as_it_was(action, message):
    members = nets()
    ensemble = Ensemble(members)
    with pytest.raises(RuntimeError, match=message):
        action(ensemble)
    check(ensemble, members, rows(4))
    assert list(map(type, ensemble.children())) == list(map(type, members[0]))


def globally(layer):
    prune.global_unstructured([(layer, "weight")], prune.L1Unstructured, amount=0.5)


@pytest.mark.parametrize(
    "change", [by_magnitude, globally, parametrizations.weight_norm, nn.utils.weight_norm, nn.utils.spectral_norm]
)
@pytest.mark.parametrize("find", [lambda e: e.get_submodule("0"), lambda e: list(e.modules())[1]], ids=["name", "list"])
def test_a_tool_that_is_given_a_whole_stack_warns(find, change):
    ensemble = Ensemble(nets())
    report._warned.clear()
    with pytest.warns(UserWarning, match=r"mixes the members.*ensemble\.apply"):
        change(find(ensemble))


def test_pruning_a_whole_stack_again_is_not_silent():
    ensemble = Ensemble(net.apply(on_layers(by_magnitude)) for net in nets())
    with pytest.raises((UserWarning, RuntimeError, IndexError)):
        by_magnitude(list(ensemble.modules())[1])


@pytest.mark.parametrize("change", [by_a_mask, square("weight")])
def test_a_tool_that_keeps_members_apart_may_be_given_a_whole_stack(change):
    members = nets()
    ensemble = Ensemble(members)
    for model in ensemble, *members:
        change(model.get_submodule("0"))
    check(ensemble, members, rows(4))
