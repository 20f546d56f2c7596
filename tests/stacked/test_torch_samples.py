"""PyTorch's own operator and module samples, with other values in each member, against the loop.

The default run takes one sample of each module, and a seeded draw of the operators. `make sweep` takes everything.
Both hold the paths that were taken to `fallbacks.txt`.
"""

import random
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

from abreast import Ensemble, each
from abreast._state.tree import leaves, map_tree

from helpers.fallbacks import IS_PINNED, FallbackList, Paths, slow_paths
from helpers.members import Model, assert_members_match, loop, path_of
from helpers.torch_samples import module_db, op_db
from helpers.twins import assert_same, probe

pytestmark = pytest.mark.filterwarnings("ignore")
LISTED = FallbackList(Path(__file__).with_name("fallbacks.txt"))
N = 3
# Results that are uninitialised or drawn at random. Random operators have tests of their own.
UNREPEATABLE = (
    "empty dropout rand bernoulli multinomial normal uniform exponential geometric cauchy rrelu fractional lowrank "
    "resize jiterator"
).split()
# A few samples are big enough to take minutes.
LARGEST = 20_000
REFUSED = (RuntimeError, TypeError, IndexError, ValueError, AssertionError)


def varied(x, interleaved=False):
    """[N, *shape]: the values of `x` in another order for each member, so that they stay in the operator's domain."""
    stack = torch.stack([x.detach().flatten().roll(index).view(x.shape) for index in range(N)])
    if interleaved and x.ndim:  # As convolutions and norms leave it.
        stack = stack.transpose(0, 1).contiguous().transpose(0, 1)
    return stack.requires_grad_(x.requires_grad)


def gradients(result, inputs):
    loss = probe([torch.view_as_real(y.resolve_conj()) if y.is_complex() else y for y in leaves(result)])
    inputs = [x for x in inputs if x.requires_grad]
    if not torch.is_tensor(loss) or not inputs:
        return []
    return torch.autograd.grad(loss, inputs, materialize_grads=True)


def observed(operator, tree):
    """A forward that returns the operator's results, and what a write to them does to its arguments."""
    places = {id(x): place for place, x in enumerate(leaves(tree))}

    def forward(self, *tensors):
        tensors = [x.clone() for x in tensors]
        args, kwargs = map_tree(lambda x: tensors[places[id(x)]], tree)
        result = operator(*args, **kwargs)
        result = leaves(result) or [torch.tensor(result) if isinstance(result, (int, float)) else torch.zeros(())]
        values = [y.clone() for y in (*result, *tensors)]
        if self.writes and result[0].numel():
            with torch.no_grad():
                result[0][(0,) * result[0].ndim] = 7
            return [x.detach() for x in tensors]
        return values

    return forward


def traced(paths, ensemble, /, *args, **kwargs):
    """Call the ensemble, and count the path that it took. No rule may have failed."""
    with slow_paths() as report:
        result = ensemble(*args, **kwargs)
    assert not [fallback for fallback in report.fallbacks if "rule raised" in fallback.how], report
    paths[path_of(report).replace(" ", "-")] += 1
    return result


def compare(paths, members, tensors, own, interleaved):
    """`own` are the places of the tensors that differ between members. What the loop refuses is only counted."""
    stacks = [varied(x, interleaved) if place in own else x for place, x in enumerate(tensors)]
    args = [each(x) if place in own else x for place, x in enumerate(stacks)]
    try:
        expected = loop(members, *args)
        expected = expected, gradients(expected, stacks)
    except REFUSED:
        paths["refused"] += 1
        return
    actual = traced(paths, Ensemble(members), *args)
    tolerance = 1e-8 if all(x.dtype != torch.float32 for x in leaves((tensors, expected))) else 1e-4
    assert_same((actual, gradients(actual, stacks)), expected, tolerance)


def check_operator(info, limit):
    paths = Paths()
    samples = list(info.sample_inputs("cpu", torch.float64, requires_grad=info.supports_autograd))
    samples = [sample for sample in samples if not sample.kwargs.get("dropout_p")]
    for sample in random.Random(0).sample(samples, min(limit, len(samples))):
        tree = (sample.input, *sample.args), sample.kwargs
        tensors = leaves(tree)
        if not tensors or any(x.layout != torch.strided or x.numel() > LARGEST for x in tensors):
            continue
        places = range(len(tensors))
        for operator in filter(None, [info.op, info.inplace_variant]):
            forward = observed(operator, tree)
            for own in {tuple(places), (0,), tuple(places[1:]), tuple(places[-1:])} - {()}:
                for interleaved, writes in [(False, False), (True, False), (False, True), (True, True)]:
                    try:
                        compare(paths, [Model(forward, writes=writes) for _ in range(N)], tensors, own, interleaved)
                    except Exception as error:
                        shapes = map_tree(lambda x: f"{x.dtype}{list(x.shape)}", tree)
                        raise AssertionError(f"{shapes}, {own=}, {interleaved=}, {writes=}: {error!r}") from error
    return paths


def build(info, sample, training):
    module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs).double()
    if any(map(nn.parameter.is_lazy, module.parameters())):
        module(*sample.forward_input.args, **sample.forward_input.kwargs)
    for child in module.modules():
        if isinstance(child, nn.Dropout):
            child.p = 0
        elif isinstance(getattr(child, "dropout", None), float):
            child.dropout = 0.0
    for parameter in module.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return module.train(training)


def check_module(info, limit):
    paths = Paths()
    for training in {True, not info.train_and_eval_differ}:
        samples = info.module_inputs_func(info, "cpu", torch.float64, requires_grad=True, training=training)
        samples = [sample for sample in samples if sample.forward_input is not None]
        for sample in random.Random(0).sample(samples, min(limit, len(samples))):
            tree = sample.forward_input.args, sample.forward_input.kwargs
            for own in (leaves(tree)[:1], leaves(tree), []):
                members = [build(info, sample, training) for _ in range(N)]
                compare_modules(paths, members, tree, {id(x) for x in own})
    return paths


def compare_modules(paths, members, tree, own):
    packed = any(isinstance(x, nn.utils.rnn.PackedSequence) for x in tree[0])
    outcomes, ensemble = [], Ensemble(members)
    for run in (partial(loop, members), partial(traced, paths, ensemble)):
        inputs = []

        def given(x, inputs=inputs):
            mine = id(x) in own and x.is_floating_point() and not packed
            inputs.append(varied(x) if mine else x.detach().requires_grad_(x.requires_grad))
            return each(inputs[-1].clone()) if mine else inputs[-1].clone()

        args, kwargs = map_tree(given, tree)
        result = leaves(run(*args, **kwargs))
        if torch.is_tensor(loss := probe(result)):
            loss.backward()
        outcomes.append((result, [x.grad for x in inputs]))
    assert_same(*outcomes, 1e-8)
    assert_members_match(ensemble, members, 1e-8)


def is_repeatable(info):
    return not any(word in info.name.lower() for word in UNREPEATABLE)


OPERATORS = [info for info in op_db if is_repeatable(info) and torch.float64 in info.supported_dtypes("cpu")]
MODULES = list(filter(is_repeatable, module_db))


@pytest.mark.parametrize("info", random.Random(0).sample(OPERATORS, 60), ids=lambda info: info.full_name)
def test_some_operators(info):
    LISTED.hold(info.full_name, check_operator(info, 1), whole=False)


@pytest.mark.parametrize("info", MODULES, ids=lambda info: info.name)
def test_modules_briefly(info):
    LISTED.hold(info.name, check_module(info, 1), whole=False)


@pytest.mark.skipif(not IS_PINNED, reason="the list is of the pinned torch's samples")
def test_the_list_has_every_operator_and_no_other():
    assert LISTED.names() == {info.full_name for info in OPERATORS} | {info.name for info in MODULES}


@pytest.mark.sweep
@pytest.mark.parametrize("info", OPERATORS, ids=lambda info: info.full_name)
def test_every_operator(info):
    LISTED.hold(info.full_name, check_operator(info, 30), whole=True)


@pytest.mark.sweep
@pytest.mark.parametrize("info", MODULES, ids=lambda info: info.name)
def test_every_module(info):
    LISTED.hold(info.name, check_module(info, 1000), whole=True)
