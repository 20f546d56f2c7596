"""Random chains of views, writes and reductions, on a split tensor and on its plain twin."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import abreast

from helpers.twins import assert_same, probe, sim


def axis(x, k):
    return k % x.ndim


def index(x, k, entry):
    return (slice(None),) * axis(x, k) + (entry,)


# Each step takes the live tensors x and y and two small ints, and returns a new live tensor, or None.
STEPS = {
    "transpose": lambda x, y, i, j: x.transpose(axis(x, i), axis(x, j)),
    "slice": lambda x, y, i, j: x[index(x, i, slice(j % 3, None if j < 6 else -1))],
    "step": lambda x, y, i, j: x[index(x, i, slice(j % 2, None, 2 + j % 3))],
    "select": lambda x, y, i, j: x.select(axis(x, i), j % x.shape[axis(x, i)]),
    "unsqueeze": lambda x, y, i, j: x.unsqueeze(i % (x.ndim + 1)),
    "squeeze": lambda x, y, i, j: x.squeeze(),
    "flatten": lambda x, y, i, j: x.flatten(*sorted((axis(x, i), axis(x, j)))),
    "unflatten": lambda x, y, i, j: x.unflatten(axis(x, i), (2 + j % 2, -1)),
    "reshape": lambda x, y, i, j: x.reshape(x.shape[::-1]),
    "diagonal": lambda x, y, i, j: x.diagonal(0, axis(x, i), axis(x, i + 1)),
    "contiguous": lambda x, y, i, j: x.contiguous(),
    "detach": lambda x, y, i, j: x.detach().clone(),
    "cat": lambda x, y, i, j: torch.cat([x, x * 2], axis(x, i)),
    "stack": lambda x, y, i, j: torch.stack([x, x * 3], axis(x, i)),
    "flip": lambda x, y, i, j: x.flip(axis(x, i)).contiguous(),
    "repeat": lambda x, y, i, j: x.repeat_interleave(2, axis(x, i)),
    "take": lambda x, y, i, j: x[index(x, i, [j % x.shape[axis(x, i)], 0, -1])].contiguous(),
    "mask": lambda x, y, i, j: x[x > 0.1],
    "add": lambda x, y, i, j: (x + y).contiguous(),
    "sum": lambda x, y, i, j: x.sum(axis(x, i), keepdim=j < 5).contiguous(),
    "centre": lambda x, y, i, j: x - x.mean(axis(x, i), keepdim=True),
    "cumsum": lambda x, y, i, j: x.cumsum(axis(x, i)),
    "scale_": lambda x, y, i, j: x.mul_(1.5),
    "add_": lambda x, y, i, j: x.add_(y.sum()),
    "cumsum_": lambda x, y, i, j: x.cumsum_(axis(x, i)),
    "copy_": lambda x, y, i, j: x.copy_(y.clone()),
    "fill": lambda x, y, i, j: x.__setitem__(index(x, i, j % x.shape[axis(x, i)]), 0.25),
    "fill masked": lambda x, y, i, j: x.__setitem__(x < -0.5, 2.0),
    "set masked": lambda x, y, i, j: x.__setitem__(x > 0, x[x > 0] * 3),
    "no_grad": lambda x, y, i, j: torch.no_grad()(x.add_)(1.0),
}
small = st.integers(0, 9)
chains = st.lists(st.tuples(st.sampled_from(list(STEPS)), small, small, small, small), min_size=3, max_size=12)


@settings(max_examples=300)
@given(st.lists(st.integers(1, 6), min_size=1, max_size=3), small, st.integers(2, 4), chains)
def test_chains_of_views_writes_and_reductions(shape, dim, devices, chain):
    values = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    leaves = [values.clone().requires_grad_() for _ in range(2)]
    plain, split = [leaves[0].clone()], [abreast.split(leaves[1], sim(devices), dim % len(shape))]
    for name, first, second, i, j in chain:
        picks = [-1 - pick % len(plain) for pick in (first // 2, second)]
        try:
            expected = STEPS[name](*(plain[pick] for pick in picks), i, j)
        except (RuntimeError, IndexError, ZeroDivisionError):  # The step does not fit these shapes.
            continue
        actual = STEPS[name](*(split[pick] for pick in picks), i, j)
        if expected is not None:
            plain.append(expected)
            split.append(actual)
    gathered = [x.clone() for x in abreast.gather(split)]
    assert_same(gathered, plain)
    for results in ([x.clone() for x in plain], gathered):
        probe(results).backward()
    assert_same(leaves[1].grad, leaves[0].grad)
