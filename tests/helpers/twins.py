"""Comparing a parallel run with its plain twin."""

import torch
from torch.testing import assert_close

from abreast._state.tree import leaves, map_tree


def sim(count):
    """The first `count` simulated devices."""
    return [f"sim:{index}" for index in range(count)]


def fresh(inputs):
    """Copies of the inputs, which are leaves with gradients of their own."""
    return map_tree(lambda x: x.detach().clone().requires_grad_(x.requires_grad), inputs)


def assert_same(actual, expected, tolerance=1e-9):
    """Equal values, shapes and dtypes, at any depth, on whatever devices."""
    assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_device=False, equal_nan=True)


def assert_same_state(model, twin, tolerance=1e-9):
    """Equal parameters, buffers and gradients. A gradient that is None must be None in both."""
    assert_same(model.state_dict(), twin.state_dict(), tolerance)
    assert_same(*({name: p.grad for name, p in each.named_parameters()} for each in (model, twin)), tolerance)


def probe(result):
    """A scalar that weighs every element of a result differently, so that a misplaced gradient shows."""
    outputs = [y for y in leaves(result) if y.requires_grad]
    return sum((y.cpu() * torch.arange(y.numel(), dtype=y.dtype).add(1).sin().view(y.shape)).sum() for y in outputs)


def assert_spread(trace, devices, limit=1.1):
    """No device did more than `limit` times the mean FLOPs of a `simdevices.record()` trace."""
    flops = [trace.flops[str(device)] for device in devices]
    assert min(flops) > 0, flops
    assert max(flops) <= limit * sum(flops) / len(flops), flops


def most_moved(trace):
    """The bytes that the busiest device has sent and received."""
    devices = {device for link in trace.copied_bytes for device in link}
    return max(sum(nbytes for link, nbytes in trace.copied_bytes.items() if device in link) for device in devices)
