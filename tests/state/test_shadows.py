"""Shadows run a model on other tensors, and never change the model itself."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.func import functional_call

import abreast
from abreast._state.modules import is_wrapper
from abreast._state.shadows import Shadows

from helpers.members import Model, mlp
from helpers.twins import assert_same


def doubled(model, x):
    shadows = Shadows.holding(model, lambda tensor: tensor * 2)
    try:
        return shadows.root(x)
    finally:
        shadows.release()


class Helper:
    def __init__(self, layer):
        self.layer, self.calls = layer, 0

    def run(self, x):
        self.calls += 1
        return self.layer(x)


def roundabout():
    """Reaches its layer in every way but by attribute."""
    layer = nn.Linear(4, 4)
    steps = [layer, layer.forward, lambda x: layer(x), Helper(layer).run]
    return Model(lambda self, x: sum(step(x) for step in self.steps), layer=layer, steps=steps)


def compiled_in_place():
    model = mlp(4, 3, 2)
    model[0].compile(backend="eager")
    return model


MODELS = {
    "plain": lambda: mlp(4, 3, 2),
    "lstm": lambda: nn.LSTM(4, 3),
    "roundabout": roundabout,
    "compiled": lambda: nn.Sequential(torch.compile(mlp(4, 3, 2), backend="eager")),
    "compiled in place": compiled_in_place,
}


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo's own, for weights that are no leaves.
@pytest.mark.parametrize("name", MODELS)
def test_shadows_hold_other_weights(name):
    model, x = MODELS[name](), torch.randn(5, 4)
    before = model(x)
    assert_same(doubled(model, x), functional_call(model, {name: p * 2 for name, p in model.named_parameters()}, x))
    assert_same(model(x), before)


def test_shadows_of_scripted_modules():
    plain, x = nn.Sequential(mlp(4, 3, 2), nn.BatchNorm1d(2)).eval(), torch.randn(5, 4)
    for model in (torch.jit.script(plain), nn.Sequential(torch.jit.script(plain[0]), plain[1])):
        assert_same(doubled(model, x), doubled(plain, x))
        assert_same(model(x), plain(x))


def test_writes_to_an_object_that_leads_to_a_layer_are_kept():
    model = roundabout()
    steps = list(model.steps)
    doubled(model, torch.randn(4))
    assert model.steps == steps and steps[-1].__self__.calls == 1 and steps[-1].__self__.layer is model.layer


def test_a_hook_sees_the_shadows_weights_and_can_look_its_module_up():
    model, seen = mlp(4, 3, 2), {}
    names = {module: name for name, module in model.named_modules()}
    first = model[0]

    def by_key(module, args, y):
        seen[module] = names[module], {nn.Linear: "linear"}[type(module)], type(module).__name__, module.bias

    first.register_forward_hook(by_key)
    first.register_forward_hook(lambda module, *_: seen.update(same=module is first and type(module) is nn.Linear))
    doubled(model, torch.randn(4))
    assert seen["same"] and seen[first][:3] == ("0", "linear", "Linear")
    assert_same(seen[first][3], first.bias * 2)


def test_hooks_that_a_call_adds_or_removes():
    model, fired, handles = nn.Linear(4, 4), [], []

    def once(module, args, y):
        handles[0].remove()
        handles.append(module.register_forward_hook(lambda *_: fired.append(module.bias)))

    handles.append(model.register_forward_hook(once))
    doubled(model, x := torch.randn(4))
    doubled(model, x)
    model(x)
    handles[1].remove()
    model(x)
    assert_same(fired, [model.bias * 2, model.bias])


def test_a_shadow_does_not_run_the_modules_finalizer_and_needs_no_collector():
    closed = []

    class Closing(nn.Linear):
        def __del__(self):
            closed.append(True)

    model = Closing(4, 4)
    model.again = lambda: model
    model.register_forward_hook(lambda module, args, y: y + model.bias)
    gc.disable()
    try:
        shadows = Shadows.holding(model, torch.clone)
        shadows.root(torch.randn(4))
        weight = weakref.ref(shadows.root.weight)
        shadows.release()
        del shadows
        assert weight() is None and not closed
    finally:
        gc.enable()


def test_a_users_module_may_have_an_attribute_named_as_a_wrappers_is():
    model = nn.Linear(4, 4)
    model._wrapped = True
    assert not is_wrapper(model) and is_wrapper(abreast.DataParallel(model, ["cpu"]))
