"""PyTorch's own operator samples, with operands apart, recomputed, in a dry run and in micro-batches."""

import itertools
import warnings

import pytest
import torch
from torch import nn

import abreast
from abreast._state.tree import leaves, map_tree

from helpers.torch_samples import op_db
from helpers.twins import assert_same, probe

pytestmark = pytest.mark.sweep
SAMPLES, PARTS = 3, 8


class Sample(nn.Module):
    """Passes each floating operand through a weight of its own, then calls the operator."""

    def __init__(self, operator):
        super().__init__()
        self.operator, self.gains = operator, nn.ParameterList(torch.ones((), dtype=torch.float64) for _ in range(2))

    def forward(self, *args, **kwargs):
        gains = itertools.cycle(self.gains)
        args, kwargs = map_tree(
            lambda x: x * next(gains).expand(x.shape) if x.is_floating_point() else x, (args, kwargs)
        )
        return self.operator(*args, **kwargs)


def outcome(model, arguments):
    args, kwargs = map_tree(lambda x: x.to("sim:0", copy=True), arguments)
    result = model(*args, **kwargs)
    with torch.no_grad():
        values = map_tree(lambda x: x.to("cpu", copy=True), result)
    if isinstance(loss := probe([y for y in leaves(result) if y.is_floating_point()]), torch.Tensor):
        loss.backward()
    return values, [p.grad for p in model.parameters()]


def cases(part):
    """Each repeatable sample that one simulated device can run, with its outcome there."""
    for operator in op_db[part::PARTS]:
        if torch.float64 not in operator.dtypes or "empty" in operator.name or "strided" in operator.name:
            continue
        if "wrapper_set_seed" in getattr(getattr(operator.op, "__code__", None), "co_names", ()):  # It is random.
            continue
        for sample in itertools.islice(operator.sample_inputs("cpu", torch.float64), SAMPLES):
            arguments = (sample.input, *sample.args), sample.kwargs
            try:
                first, second = (outcome(Sample(operator.op).to("sim:0"), arguments) for _ in range(2))
                assert_same(first, second, 0)
            except Exception:
                continue
            yield operator, arguments, first


@pytest.mark.parametrize("part", range(PARTS))
def test_every_sample(part):
    plans = {
        "apart": {"plan": {"gains.0": 0, "gains.1": 1}},
        "recomputed": {"plan": abreast.Plan({"gains.0": 0, "gains.1": 1}, recompute=[""])},
        "measured": {"devices": [0, 1]},
        "micro-batches": {"plan": {"gains.0": 0, "gains.1": 1}, "microbatches": 2},
    }
    failures, count = {}, 0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for operator, arguments, expected in cases(part):
            for name, options in plans.items():
                count += 1
                try:
                    assert_same(
                        outcome(abreast.ModelParallel(Sample(operator.op), **options), arguments), expected, 1e-7
                    )
                except Exception as error:
                    failures.setdefault((operator.name, name), f"{type(error).__name__}: {error}"[:150])
    assert count > 400
    assert not failures, "\n".join(f"{key}: {text!r}" for key, text in failures.items())
