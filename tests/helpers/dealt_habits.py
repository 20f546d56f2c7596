"""More that an Ensemble with `devices` must do, in one process and on ranks: what users do around the plain step."""

import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import abreast
from abreast import Ensemble, each

from helpers.dealt import models
from helpers.members import assert_members_match, check, loop, mlp, nets, watched
from helpers.twins import assert_same


class Placed(nn.Linear):
    @property
    def device(self):
        return self.weight.device


def the_device_is_the_first(devices):
    def forward(self, x, cache):
        cache.device, cache.rows = x.device, cache.rows + self.layer(x)

    assert Ensemble([Placed(2, 2) for _ in range(6)], devices=devices).device == torch.device(devices[0])
    members, x, cache = models(forward, 6), torch.randn(4), SimpleNamespace(rows=0)
    ensemble = Ensemble(members, devices=devices)
    assert not any(watched(ensemble, x, cache)[2] for _ in range(2))
    assert_same(abreast.gather(cache.rows), 2 * loop([member.layer for member in members], x))


def built_in_inference_mode(devices):
    members, x = nets(6), torch.randn(5, 4)
    with torch.inference_mode():
        ensemble = Ensemble(members, devices=devices)
    (ensemble(x).square().sum().cpu() + loop(members, x).square().sum()).backward()
    assert_members_match(ensemble, members)


def backward_inside_a_looped_member(devices):
    members, x = models(lambda self, x: self.layer(x).square().sum().backward()), torch.randn(5, 4)
    ensemble = Ensemble(members, devices=devices, fuse=False)
    for model in (ensemble, *members):
        model(x)
    assert_members_match(ensemble, members)


def attributes_of_different_shapes(devices):
    members, x = models(lambda self, x: self.layer(x) @ self.basis @ self.basis.T, 6), torch.randn(5, 4)
    for index, member in enumerate(members):
        member.basis = torch.randn(4, 1 + index // 2)
    assert_same(watched(Ensemble(members, devices=devices), x)[0], loop(members, x))


def hooks_that_differ_in_what_they_hold(devices):
    def scale(module):
        if isinstance(module, nn.Linear):
            factor = module.bias.sum().item()
            module.register_forward_hook(lambda module, args, output: output * factor)

    members, x = [mlp(4, 3, 2) for _ in range(6)], torch.randn(5, 4)
    ensemble = Ensemble(members, devices=devices).apply(scale)
    assert_same(watched(ensemble, x)[0], loop([member.apply(scale) for member in members], x))


def a_hook_that_keeps_one_blocks_tensor_warns(devices):
    ensemble, x, kept = Ensemble([mlp(4, 3, 2) for _ in range(6)], devices=devices), torch.randn(5, 4), {}
    layer = ensemble.get_submodule("0")
    layer.register_forward_hook(lambda module, args, output: setattr(module, "kept", output))
    ensemble(x)
    assert_same(abreast.gather(layer.kept), layer(x))
    layer.register_forward_hook(lambda module, args, output: kept.update(hidden=output.detach()))
    with pytest.warns(UserWarning, match=r"only one block's.*module.kept = output"):
        ensemble(x)


def hooks_on_parameters(devices):
    ensemble, x, seen = Ensemble([nn.Linear(4, 2) for _ in range(6)], devices=devices), torch.randn(5, 4), []
    ensemble.weight.register_hook(seen.append)
    ensemble(x).sum().backward()
    assert_same(abreast.gather(seen), [x.sum(0).expand(6, 2, 4)])
    with pytest.raises(RuntimeError, match=r"after backward, with the parameter's \.grad"):
        ensemble.bias.register_post_accumulate_grad_hook(print)
    with pytest.warns(UserWarning, match="hook on a member's parameter"):
        ensemble.apply(lambda module: module.bias.register_hook(torch.neg))
    ensemble.bias.register_hook(torch.neg)
    with pytest.raises(RuntimeError, match="a hook cannot change its gradient"):
        ensemble(x).sum().backward()


def gradients_that_only_some_blocks_have(devices):
    def forward(self, x, goes_on):
        return self.layer(x) + self.extra(x) if goes_on else self.layer(x)

    members, x, flags = models(forward, 6, extra=nn.Linear(4, 4)), torch.randn(5, 4), each([False] * 4 + [True] * 2)
    ensemble = Ensemble(members, devices=devices, fuse=False)
    ensemble(x, flags).sum().backward()
    assert_same(abreast.gather(ensemble.extra.bias.grad)[:, 0], torch.tensor([0.0] * 4 + [5.0] * 2))
    inputs = [ensemble.layer.bias, ensemble.extra.bias]
    used, unused = torch.autograd.grad(ensemble.subset([0, 1])(x, False).sum(), inputs, allow_unused=True)
    assert unused is None
    assert_same(abreast.gather(used)[:, 0], torch.tensor([5.0] * 2 + [0.0] * 4))
    with pytest.raises(RuntimeError, match="index 1 appears to not have been used"):
        torch.autograd.grad(ensemble.subset([0, 1])(x, False).sum(), inputs)


def other_weights_by_functional_call(devices):
    members, x, grads = [nn.Linear(4, 2) for _ in range(6)], torch.randn(5, 4), []
    for ensemble in (Ensemble(members, devices=devices), Ensemble(members)):
        plain = torch.ones(6, 2, device=ensemble.bias.device, requires_grad=True)
        (slope,) = torch.autograd.grad(ensemble(x).square().sum(), ensemble.weight, create_graph=True)
        weights = {"weight": ensemble.weight - 0.1 * slope, "bias": plain}
        torch.func.functional_call(ensemble, weights, x).square().sum().backward()
        grads.append(abreast.gather([ensemble.weight.grad, plain.grad]))
    assert_same(*grads)


def what_all_members_use_gets_all_their_gradients(devices):
    members, x = models(lambda self, x: self.layer(x).add_(self.trunk.bias) * self.scale, 6), torch.randn(5, 4)
    trunk, scale = nn.Linear(4, 4), torch.ones(4, device=devices[0], requires_grad=True)
    for member in members:
        member.trunk, member.scale = trunk, scale
    ensemble = Ensemble(members, shared=["trunk"], devices=devices)
    (y := ensemble(x)).sum().backward()
    assert_same([ensemble.trunk.bias.grad, scale.grad], [torch.full((4,), 30.0), y.sum((0, 1))])


def leaves_that_members_make(devices):
    def forward(self, x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(self.layer(x).tanh().sum(), x, create_graph=True)[0]

    check(models(forward, 6), torch.randn(5, 4), devices=devices, path=None, calls=1)


def arguments_are_freed_without_the_collector(devices):
    ensemble, xs = Ensemble([nn.Linear(4, 2) for _ in range(6)], devices=devices), torch.randn(6, 5, 4)
    gc.disable()
    try:
        ensemble(each(xs))
        reference = weakref.ref(xs)
        del xs
        assert reference() is None
    finally:
        gc.enable()


def members_write_to_another_ensembles_weights(devices):
    members, others = models(lambda self, own: own.data.lerp_(self.layer.bias.data, 0.25), 6), models(None, 6)
    ensemble, target = Ensemble(members, devices=devices), Ensemble(others, devices=devices)
    with torch.no_grad():
        ensemble(each(target.layer.bias))
    for member, other in zip(members, others, strict=True):
        member(other.layer.bias)
    assert_members_match(target, others)


def initialisers_of_torch(devices):
    ensemble = Ensemble([nn.Linear(4, 2) for _ in range(6)], devices=devices)
    nn.init.uniform_(ensemble.bias, 2, 3)
    assert len((values := abreast.gather(ensemble.bias, "cpu")).unique()) == 12 and values.min() >= 2


def a_checkpoint_that_does_not_fit_leaves_members_on_meta(devices):
    with torch.device("meta"):
        ensemble = Ensemble([nn.Linear(4, 2, bias=False) for _ in range(6)], devices=devices)
    with pytest.raises(RuntimeError, match="none of their shape for 6 members"):
        ensemble.load_state_dict({"weight": torch.ones(5, 2, 4)})
    with pytest.raises(RuntimeError, match="is on meta"):
        ensemble(torch.ones(4))


CASES = [
    members_write_to_another_ensembles_weights,
    initialisers_of_torch,
    a_checkpoint_that_does_not_fit_leaves_members_on_meta,
    the_device_is_the_first,
    built_in_inference_mode,
    backward_inside_a_looped_member,
    attributes_of_different_shapes,
    hooks_that_differ_in_what_they_hold,
    a_hook_that_keeps_one_blocks_tensor_warns,
    hooks_on_parameters,
    gradients_that_only_some_blocks_have,
    other_weights_by_functional_call,
    what_all_members_use_gets_all_their_gradients,
    leaves_that_members_make,
    arguments_are_freed_without_the_collector,
]
