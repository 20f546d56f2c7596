"""Comparing an Ensemble with the loop over its members."""

import warnings
from itertools import pairwise
from unittest import mock

import torch
from torch import nn

import abreast
from abreast._explain import report as reports
from abreast._members import run
from abreast._members.arguments import Each
from abreast._state.tree import leaves, map_tree

from helpers.twins import assert_same, probe


class Model(nn.Module):
    """A module whose forward is `function(self, ...)`, and whose attributes are `parts`."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, /, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def mlp(*widths):
    layers = [layer for i, o in pairwise(widths) for layer in (nn.Linear(i, o), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def seen_by(value, index):
    """What member `index` of a loop is given for an argument: its row of an `each`, or a copy of its own."""
    if isinstance(value, Each):
        return value[0][index].clone() if isinstance(value[0], torch.Tensor) else value[0][index]
    if type(value) in (list, tuple):
        return type(value)(seen_by(item, index) for item in value)
    if type(value) is dict:
        return {key: seen_by(item, index) for key, item in value.items()}
    return value.clone() if isinstance(value, torch.Tensor) else value


def stack(results):
    columns = iter(zip(*map(leaves, results), strict=True))
    return map_tree(lambda _: torch.stack(next(columns)), results[0])


def loop(members, /, *args, **kwargs):
    return stack([member(*seen_by(args, i), **seen_by(kwargs, i)) for i, member in enumerate(members)])


def assert_members_match(ensemble, members, tolerance=1e-9):
    """Equal parameters, buffers and gradients. A member with no gradient has zeros, unless no member has one."""
    expected = stack([dict(member.named_buffers()) | dict(member.named_parameters()) for member in members])
    assert_same(abreast.gather(dict(ensemble.named_buffers()) | dict(ensemble.named_parameters())), expected, tolerance)
    for name, parameter in ensemble.named_parameters():
        grads = [member.get_parameter(name).grad for member in members]
        if all(grad is None for grad in grads):
            assert parameter.grad is None, name
        else:
            grads = [torch.zeros_like(expected[name][0]) if grad is None else grad.to_dense() for grad in grads]
            assert_same({name: abreast.gather(parameter.grad)}, {name: torch.stack(grads)}, tolerance)


def path_of(report):
    """The slowest way in which any part of a call ran: "rules", "vmap", "operator loop" or "call loop"."""
    if any(fallback.operator == "the whole call" for fallback in report.fallbacks):
        return "call loop"
    if any("member by member" in fallback.how for fallback in report.fallbacks):
        return "operator loop"
    return "vmap" if any("vmap" in fallback.how for fallback in report.fallbacks) else "rules"


def watched(function, /, *args, **kwargs):
    """The result of a call, its report, and the slow-path warnings that it gave."""
    reports._warned.clear()
    with warnings.catch_warnings(record=True) as caught, abreast.explain() as report:
        warnings.simplefilter("always", abreast.SlowPathWarning)
        result = function(*args, **kwargs)
    return result, report, [warning for warning in caught if warning.category is abreast.SlowPathWarning]


def check(members, /, *args, path="rules", fuse=True, calls=2, tolerance=1e-9, devices=None, **kwargs):
    """Results, all gradients and state are the loop's, call after call, and it took `path` unless that is None."""
    ensemble = abreast.Ensemble(members, fuse=fuse, devices=devices)
    inputs = [x for x in leaves((args, kwargs)) if x.requires_grad]
    for _ in range(calls):
        expected = loop(members, *args, **kwargs)
        with mock.patch.object(run, "looped", wraps=run.looped) as looping:
            actual, report, caught = watched(ensemble, *map_tree(torch.clone, args), **map_tree(torch.clone, kwargs))
        assert_same(actual, expected, tolerance)
        assert [y.requires_grad for y in leaves(actual)] == [y.requires_grad for y in leaves(expected)]
        if fuse and path is not None:
            assert path_of(report) == path, report
            # The report shows only the loops that own up.
            assert looping.called == (path == "call loop" or len(members) == 1)
        assert len(caught) == (path_of(report) == "call loop")
        grads = []
        for result in (actual, expected):
            if isinstance(loss := probe(result), torch.Tensor):
                loss.backward()
            grads.append([x.grad for x in inputs])
            for x in inputs:
                x.grad = None
        assert_same(*grads, tolerance)
        assert_members_match(ensemble, members, tolerance)
    return ensemble


class Net(nn.Module):
    def __init__(self, width=6):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Tanh())
        self.head = nn.Linear(width, 2)
        self.temperature = 2.0

    def forward(self, x):
        return self.head(self.encoder(x)) / self.temperature

    def predict(self, batch):
        return {"logits": self(batch["x"]), "rest": (batch["scale"] * self.head.bias, "text", None)}

    def grow(self):
        self.head = nn.Linear(6, 3)

    def save(self, file):
        torch.save(self.state_dict(), file)


def nets(count=3):
    return [Net() for _ in range(count)]
