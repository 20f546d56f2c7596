"""The walkers of a user's containers and objects."""

import copy
import dataclasses
from collections import deque
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils._pytree import register_pytree_node

import abreast
from abreast._state.contents import has_changed, parts_of, undo
from abreast._state.join import Join
from abreast._state.objects import ObjectMap, map_objects
from abreast._state.tree import TreeMap, leaves, map_tree

from helpers.twins import assert_same, sim


class Box:
    def __init__(self, x):
        self.x = x


class SlottedBox:
    __slots__ = ("unset", "x")

    def __init__(self, x):
        self.x = x


class Open(Box):
    pass


class Slotted(SlottedBox):
    __slots__ = ()


class InAHelper:
    def __init__(self, x):
        self._helper = SlottedBox(x)

    x = property(lambda self: self._helper.x, lambda self, x: setattr(self._helper, "x", x))


class InAClosure:
    def __init__(self, x):
        self.x = x

    x = property(lambda self: self._get(), lambda self, x: setattr(self, "_get", lambda: x))


REGISTERED = [Open, Slotted, InAHelper, InAClosure]
for kind in REGISTERED:
    register_pytree_node(kind, lambda box: ([box.x], None), lambda parts, _, kind=kind: kind(*parts))


@dataclasses.dataclass(slots=True)
class Fields:
    x: object


@pytest.mark.parametrize("kind", [*REGISTERED, Fields, lambda x: SimpleNamespace(x=x)])
def test_a_container_is_copied_only_if_a_tensor_in_it_is_replaced(kind):
    box = kind(x := torch.ones(2))
    assert leaves([box, box]) == [x] and map_tree(lambda tensor: tensor, box) is box
    first, second = map_tree(lambda tensor: tensor * 2, [box, box])
    assert first is second and type(first) is type(box) and box.x is x
    assert_same(first.x, x * 2)


@pytest.mark.parametrize("kind", [Box, SlottedBox])
def test_other_objects_are_opened_only_on_request(kind):
    box = kind(torch.ones(2))
    assert leaves(box) == []
    assert_same(map_objects(lambda tensor: tensor * 2, box).x, box.x * 2)


def test_a_registered_class_that_shows_its_children_keeps_its_other_objects_closed():
    box = Open(x := torch.ones(2))
    box.tokenizer = Box(torch.ones(3))
    assert leaves(box) == [x]


class Accumulating(nn.Linear):
    def forward(self, box):
        self.given = type(box.x)
        box.x = super().forward(box.x)
        return type(box)(box.x * 2)


@pytest.mark.parametrize("kind", REGISTERED)
def test_a_registered_argument_is_split_and_gets_the_models_assignment(kind):
    twin, x = Accumulating(4, 4), torch.randn(6, 4)
    model, boxes = abreast.DataParallel(copy.deepcopy(twin), sim(2), "cpu"), (kind(x), kind(x))
    assert_same(model(boxes[0]).x, twin(boxes[1]).x)
    assert model.given is not torch.Tensor and type(boxes[0].x) is torch.Tensor
    assert_same(boxes[0].x, boxes[1].x)


@pytest.mark.parametrize("kind", REGISTERED)
def test_a_registered_result_is_gathered_and_joined(kind):
    x = torch.randn(6, 4)
    assert type(abreast.gather(kind(abreast.split(x, sim(2)))).x) is torch.Tensor
    assert_same(Join(torch.cat, tuple)([kind(part) for part in x.chunk(2)]).x, x)


def test_what_a_callee_does_to_the_copies_reaches_the_originals():
    x = torch.ones(2)
    value = {"gone": x, "kept": x, "queue": deque([x]), "box": Fields(x)}
    inward = TreeMap(lambda tensor: tensor * 2)
    given = inward(value)
    del given["gone"]
    given["queue"].append(3)
    given["box"].x = given["kept"] + 1
    inward.write_back(torch.neg)
    assert list(value) == ["kept", "queue", "box"] and value["kept"] is x and list(value["queue"]) == [x, 3]
    assert_same(value["box"].x, x * -3)


def test_undo_restores_what_a_map_has_opened():
    box, table = SlottedBox([1]), {"a": 1, "b": 2}
    walk = ObjectMap(lambda value: value)
    walk((box, table))
    box.x.append(2)
    box.unset, table["a"] = 3, table.pop("a")
    assert all(has_changed(*saved) for saved in walk.opened)
    undo(walk.opened)
    assert parts_of(box) == {"x": [1]} and list(table) == ["a", "b"]
