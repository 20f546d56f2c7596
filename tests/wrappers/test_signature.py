"""A wrapper's `forward` has the signature of the model's."""

import copy
import gc
import inspect
import pickle
import weakref
from functools import partial

import pytest
import torch
from torch import nn

from abreast import DataParallel, Ensemble, ModelParallel

from helpers.twins import assert_same


class Scaled(nn.Linear):
    def forward(self, x, scale: float = 2.0, *, labels=None):
        return super().forward(x) * scale


def members():
    return [Scaled(4, 2) for _ in range(3)]


WRAPPERS = {
    "Ensemble": lambda: Ensemble(members()),
    "subset": lambda: Ensemble(members()).subset([1]),
    "DataParallel": lambda: DataParallel(Scaled(4, 2), ["cpu"] * 2),
    "ModelParallel": lambda: ModelParallel(Scaled(4, 2), {"": "cpu"}),
    "nested": lambda: DataParallel(Ensemble(members()), ["cpu"] * 2),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_it_is_a_method_with_the_models_signature(name):
    wrapper, x = WRAPPERS[name](), torch.randn(4, 4)
    assert wrapper.forward.__self__ is wrapper and wrapper.forward == wrapper.forward
    for forward in (wrapper.forward, copy.deepcopy(wrapper).forward, pickle.loads(pickle.dumps(wrapper.forward))):
        assert inspect.signature(forward) == inspect.signature(Scaled(4, 2).forward)
        assert_same(forward(x, scale=3.0), wrapper(x, 3.0))
    assert_same(inspect.unwrap(wrapper.forward)(x), wrapper(x))


def test_it_follows_a_forward_that_is_assigned():
    model = Scaled(4, 2)
    wrapper = DataParallel(model, ["cpu"] * 2)
    model.forward = partial(lambda own, rows: own(rows), model.forward)
    assert list(inspect.signature(wrapper.forward).parameters) == ["rows"]


def test_a_subclass_has_its_own():
    class Mean(Ensemble):
        def forward(self, rows):
            return super().forward(rows, 1.0).mean(0)

    models, x = members(), torch.randn(5, 4)
    assert list(inspect.signature(Mean(models).forward).parameters) == ["rows"]
    assert_same(Mean(models)(x), Ensemble(models)(x, 1.0).mean(0))


def test_it_makes_no_cycle():
    wrapper = Ensemble(members())
    inspect.signature(wrapper.forward)
    gc.disable()
    try:
        alive = weakref.ref(wrapper)
        del wrapper
        assert alive() is None
    finally:
        gc.enable()
