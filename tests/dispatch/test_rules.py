"""The tables of rules: each name in them means something, and each rule does its work."""

from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad

import abreast
from abreast._dispatch.rules import resolve
from abreast._split.rules import plain
from abreast._split.tensor import Split
from abreast._stacked.tensor import Stacked, wrap
from abreast._state.tree import leaves, map_tree

from helpers.fallbacks import IS_PINNED, slow_paths
from helpers.members import Model, loop, path_of
from helpers.programs import AUTOGRAD, OPERATIONS, SPLIT_ONLY
from helpers.twins import assert_same, probe

pytestmark = pytest.mark.usefixtures("float64")
N = 3
#: Names that the pinned torch has, and an older one may lack.
NEWER = {"F.linear_cross_entropy"}


@pytest.mark.parametrize("table", [Stacked.rules, Split.rules, plain.rules])
def test_every_name_in_a_table_is_one_of_torchs(table):
    unknown = {name for entry in table.entries for name in entry.names if not resolve(name)}
    assert unknown <= (set() if IS_PINNED else NEWER)
    lost = [entry for entry in table.entries if entry not in table.values() and not NEWER.issuperset(entry.names)]
    assert lost == [], "later rules have taken all the names of an earlier one"


@contextmanager
def every_rule_serves(table, refusing=()):
    """Fail unless each rule gives a result inside the block. The rules `refusing` exist to raise, and must do that."""
    idle = {entry.rule: f"{entry.rule.__name__} ({entry.names[:1]})" for entry in table.values()}

    def spy(rule, op):
        try:
            result = rule(op)
        except RuntimeError:
            if rule.__name__ in refusing:
                idle.pop(rule, None)
            raise
        idle.pop(rule, None)
        return result

    with mock.patch.dict(table, {func: replace(each, rule=partial(spy, each.rule)) for func, each in table.items()}):
        yield
    assert not idle, f"These rules always decline, or tests/helpers/programs.py does not use them: {[*idle.values()]}"


def outcome(function, *inputs):
    """The tensors in the result, its other values, and the gradients."""
    result = function(*(x.clone() for x in inputs))
    result = abreast.gather(result)
    loss = probe(result)
    grads = torch.autograd.grad(loss, inputs, materialize_grads=True) if torch.is_tensor(loss) else ()
    return (leaves(result), grads), repr(map_tree(lambda _: None, result))


def assert_same_outcome(function, twin, *inputs):
    (actual, rest), (expected, twins_rest) = outcome(function, *inputs), outcome(twin, *inputs)
    assert_same(actual, expected)
    assert rest == twins_rest


def twins(program):
    """The program as an ensemble and as a loop, over each member's own `x` and `w`."""
    members = [Model(lambda self, x, w: program(x, w)) for _ in range(N)]

    def together(x, w):
        with slow_paths() as report:
            result = abreast.Ensemble(members)(abreast.each(x), abreast.each(w))
        assert path_of(report) != "call loop", report
        return result

    return together, lambda x, w: loop(members, abreast.each(x), abreast.each(w))


def test_every_stacked_rule_serves():
    x, w = torch.randn(N, 6, 4, 4, requires_grad=True), torch.randn(N, 4, 4, requires_grad=True)
    with every_rule_serves(Stacked.rules, refusing=("raw_memory", "address")):
        for program in OPERATIONS + AUTOGRAD:
            assert_same_outcome(*twins(program), x, w)
        for needs_memory in (torch.Tensor.data_ptr, torch.Tensor.storage_offset):
            with pytest.raises(RuntimeError, match="needs a member's own memory"):
                needs_memory(wrap(x))


def test_every_split_rule_serves():
    x, w = torch.randn(6, 4, 4, requires_grad=True), torch.randn(4, 4, requires_grad=True)
    split = partial(abreast.split, devices=["cpu"] * 4, batch="whole")
    with every_rule_serves(Split.rules, refusing=("no_address", "strided")):
        for program in OPERATIONS + AUTOGRAD + SPLIT_ONLY:
            assert_same_outcome(lambda x, w, program=program: program(split(x), w), program, x, w)
        with pytest.raises(RuntimeError, match="has no data_ptr"):
            split(x).data_ptr()
        with pytest.raises(RuntimeError, match="cannot address the storage"):
            split(x)[:, 1:].as_strided((2,), (1,))


def by_dual_tensors(function, primals, tangents):
    with forward_ad.dual_level():
        pairs = map(forward_ad.unpack_dual, leaves(function(*map(forward_ad.make_dual, primals, tangents))))
        return [torch.zeros_like(y) if tangent is None else tangent for y, tangent in pairs if y.is_floating_point()]


def by_transform(function, primals, tangents):
    def floats(*inputs):
        return [y.double() for y in leaves(function(*inputs))] or inputs

    return torch.func.jvp(floats, primals, tangents)[1]


@pytest.mark.parametrize("derive", [by_dual_tensors, by_transform])
def test_forward_mode_through_every_stacked_rule(derive):
    primals = torch.randn(N, 6, 4, 4, requires_grad=True), torch.randn(N, 4, 4, requires_grad=True)
    tangents, compared = tuple(map(torch.randn_like, primals)), 0
    for program in OPERATIONS:
        together, apart = twins(program)
        expected = None
        with suppress(NotImplementedError):  # Torch has no such derivative.
            expected = derive(apart, map_tree(torch.clone, primals), map_tree(torch.clone, tangents))
        if expected is not None:
            assert_same(derive(together, map_tree(torch.clone, primals), map_tree(torch.clone, tangents)), expected)
            compared += 1
    assert compared >= len(OPERATIONS) - 8
