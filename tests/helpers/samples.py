"""Compares PyTorch's own operator and module samples with the same split on each axis.

Each check returns how many cases it compared, and adds the path of each to `paths`.
"""

import copy
import itertools
import random

import torch

import abreast
from abreast._state.tree import leaves, map_tree

from helpers.fallbacks import Paths, slow_paths
from helpers.torch_samples import module_db, op_db
from helpers.twins import assert_same, probe

# Results that are uninitialised or drawn at random. Random operators have tests of their own.
UNREPEATABLE = (
    "empty dropout rand bernoulli multinomial normal uniform exponential geometric cauchy rrelu fractional lowrank "
    "resize multi_head_attention jiterator"
).split()


def comparable(info):
    name = info.name
    return torch.float64 in info.supported_dtypes("cpu") and not any(word in name for word in UNREPEATABLE)


def place(tree, devices, axis=None, everything=False):
    """Copies on the first device. With `axis`, the first tensor is split on it, and perhaps all that have the axis."""
    tensors = [x for x in leaves(tree) if x.layout == torch.strided]
    copies = {id(x): x.detach().to(devices[0]).requires_grad_(x.requires_grad) for x in tensors}
    roots, chosen = list(copies.values()), {id(x) for x in (tensors if everything else tensors[:1])}

    def convert(x):
        copied = copies[id(x)].clone()  # Not a leaf, so that it may be written to.
        if id(x) in chosen and axis is not None and axis < x.ndim:
            return abreast.split(copied, devices, axis, batch="whole")  # The default follows an earlier test's wrapper.
        return copied

    return map_tree(convert, tree), roots


def outcome(function, tree, *split):
    """The results, the arguments afterwards, the gradients, and what a write to the results does to the arguments."""
    (args, kwargs), roots = place(tree, *split)
    result = function(*args, **kwargs)
    whole = abreast.gather(result)
    values = map_tree(torch.clone, (whole, abreast.gather(leaves((args, kwargs)))))
    real = [torch.view_as_real(y.resolve_conj()) if y.is_complex() else y for y in leaves(whole)]
    loss = probe(real)
    if torch.is_tensor(loss):
        loss.backward()
    with torch.no_grad():
        for y in leaves(result)[:1]:
            y[(0,) * y.ndim] = 7 if y.numel() else y
    return values, [x.grad for x in roots], abreast.gather(leaves((args, kwargs)))


def sweep(function, tree, devices, paths):
    """Compare each way of splitting with the plain run. Returns how many there were."""
    tensors = leaves(tree)
    if not tensors or any(x.layout != torch.strided for x in tensors):
        return 0
    try:
        expected = outcome(function, tree, devices)
    except (RuntimeError, TypeError, IndexError, ValueError):  # These devices cannot run this sample.
        paths["refused"] += 1
        return 0

    def traced(*args, **kwargs):
        with slow_paths() as report:
            result = function(*args, **kwargs)
        paths["gathered" if report.fallbacks else "rules"] += 1
        return result

    ways = list(itertools.product(range(tensors[0].ndim), {False, len(tensors) > 1}))
    for axis, everything in ways:
        try:
            actual = outcome(traced, tree, devices, axis, everything)
            assert_alike(actual, expected)
        except Exception as error:
            shapes = map_tree(lambda x: f"{x.dtype}{list(x.shape)}", tree)
            raise AssertionError(f"split on {axis} ({everything=}): {shapes}: {error!r}") from error
    return len(ways)


def assert_alike(actual, expected):
    (result, after), grads, written = actual
    (twin_result, twin_after), twin_grads, twin_written = expected
    if leaves(twin_result):
        result, twin_result = leaves(result), leaves(twin_result)
    elif not isinstance(twin_result, (int, float, complex)):
        assert repr(result) == repr(twin_result)
        result = twin_result = None
    tolerance = 1e-9 if all(x.dtype != torch.float32 for x in leaves(expected)) else 1e-4
    assert_same((result, after, written), (twin_result, twin_after, twin_written), tolerance)
    # Among ranks, a result's gradient is scaled by their number in the result's own dtype, and so is rounded in that.
    rounded = [
        torch.finfo(y.dtype).eps for y in leaves(result) if y.requires_grad and torch.distributed.is_initialized()
    ]
    assert_same(grads, twin_grads, max([tolerance, *rounded]))


def check_operator(info, limit, devices, paths=None):
    paths = Paths() if paths is None else paths
    torch.manual_seed(0)
    samples = list(info.sample_inputs("cpu", torch.float64, requires_grad=info.supports_autograd))
    samples = [each for each in samples if not each.kwargs.get("dropout_p")]
    variants = [info.op, *filter(None, [info.inplace_variant])]
    chosen = random.Random(0).sample(samples, min(limit, len(samples)))
    try:
        trees = [((each.input, *each.args), each.kwargs) for each in chosen]
        return sum(sweep(f, tree, devices, paths) for tree in trees for f in variants)
    except AssertionError as error:
        raise AssertionError(f"{info.full_name}: {error}") from error


def check_module(info, limit, devices, paths):
    compared = 0
    for training in {True, not info.train_and_eval_differ}:
        samples = info.module_inputs_func(info, "cpu", torch.float64, requires_grad=True, training=training)
        samples = [each for each in samples if each.forward_input is not None]
        for sample in random.Random(0).sample(samples, min(limit, len(samples))):
            module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
            module = module.to(devices[0], torch.float64).train(training)
            for child in module.modules():
                if isinstance(child, torch.nn.Dropout):
                    child.p = 0
                elif isinstance(getattr(child, "dropout", None), float):
                    child.dropout = 0.0

            def run(*args, module=module, **kwargs):
                torch.manual_seed(0)  # Lazy modules draw their weights.
                fresh = copy.deepcopy(module)
                result = abreast.gather(fresh(*args, **kwargs))
                loss, weights = probe(result), list(fresh.parameters())
                grads = torch.autograd.grad(loss, weights, retain_graph=True, allow_unused=True) if weights else ()
                return map_tree(torch.clone, result), list(grads), list(fresh.buffers())

            compared += sweep(run, (sample.forward_input.args, sample.forward_input.kwargs), devices, paths)
    return compared


OPERATORS = [info for info in op_db if comparable(info)]
MODULES = [info for info in module_db if not any(word in info.name.lower() for word in UNREPEATABLE)]
