"""What Inductor is given equals the recorded graph. These tests run it operator by operator."""

import math

import pytest
import torch
import torch.nn.functional as F

from abreast import _torch
from abreast._compile import backends, ranges
from abreast._ops.op import Op

from helpers.twins import assert_same, sim

pytestmark = pytest.mark.usefixtures("float64")


def rewritten(function, inputs):
    return backends._for_inductor(_torch.trace_graph(function, inputs), inputs)


def with_gradients(function, count):
    def run(*inputs):
        leaves = [x.detach().requires_grad_() for x in inputs[:count]]
        y, *rest = function(*leaves, *inputs[count:])
        return y, *rest, *torch.autograd.grad(y, leaves, y.detach().nan_to_num().cos())

    return run


def assert_lowered(function, inputs, is_lowered=True, words=("batch_norm", "max_pool", "attention")):
    graph, copies = rewritten(function, inputs), [x.clone() for x in inputs]
    assert any(word in graph.code for word in words) != is_lowered
    actual, expected = graph(*inputs), function(*copies)
    torch.testing.assert_close((actual, inputs), (expected, copies), rtol=1e-9, atol=1e-9, equal_nan=True)
    for got, wanted in zip(actual, expected, strict=True):
        assert got.stride() == wanted.stride()


def picture(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("tracks", [False, True])
def test_batch_norm(affine, tracks):
    def norm(x, *rest):
        weights, statistics = rest[:2] if affine else (None, None), rest[-2:] if tracks else (None, None)
        return [F.batch_norm(x, *statistics, *weights, training=True, momentum=0.3)]

    inputs = [1000 + picture(3, 5, 2, 4), *(torch.rand(5) for _ in range(2 * (affine + tracks)))]
    assert_lowered(with_gradients(norm, 1 + 2 * affine), inputs)


@pytest.mark.parametrize(
    ("options", "is_lowered"),
    [
        ({"kernel_size": 2}, True),
        ({"kernel_size": (3, 2), "stride": (3, 2), "ceil_mode": True}, True),
        ({"kernel_size": (1, 2)}, True),
        ({"kernel_size": 3}, False),
        ({"kernel_size": 2, "stride": 1}, False),
        ({"kernel_size": 2, "padding": 1}, False),
        ({"kernel_size": 2, "dilation": 2}, False),
    ],
)
def test_pooling_picks_torchs_pixel_among_ties_and_nans(options, is_lowered):
    x = picture(2, 3, 6, 4).round()
    x[0, 0, :2, :2], x[0, 1, 0, :2], x[1, 0] = -math.inf, math.nan, 0
    assert_lowered(with_gradients(lambda x: F.max_pool2d(x, **options, return_indices=True), 1), [x], is_lowered)


def test_pooling_backward_in_a_graph_of_its_own():
    x = picture(2, 3, 4, 4)
    y, indices = F.max_pool2d(x, 2, return_indices=True)

    def backward(grad, x, indices):
        return [torch.ops.aten.max_pool2d_with_indices_backward(grad, x, [2, 2], [], [0], [1], False, indices)]

    assert_lowered(backward, [y, x, indices])


@pytest.mark.parametrize("outputs", [1, 2])
def test_a_layer_with_one_output(outputs):
    def layer(bias, x, weight):
        return torch.baddbmm(bias, x, weight), torch.bmm(x @ weight, weight.mT)

    inputs = [torch.randn(2, 1, outputs), torch.randn(2, 5, 3), torch.randn(2, 3, outputs)]
    assert_lowered(layer, inputs, outputs == 1, ["bmm"])


def test_the_sum_over_a_folded_batch():
    x = torch.randn(3, 4, 5, 2, 6).permute(3, 0, 4, 1, 2)
    graph = rewritten(lambda x: x.sum((1, 3, 4)), [x])
    assert graph.code.count("aten.sum") == 2
    assert_same(graph(x), x.sum((1, 3, 4)))


@pytest.mark.parametrize("case", ["plain", "causal", "masked", "scaled", "long"])
def test_attention(case):
    mask = torch.randn(2, 1, 3, 5).masked_fill(torch.rand(2, 1, 3, 5) < 0.3, -math.inf)
    mask[0, 0, 1] = -math.inf
    inputs = [torch.randn(2, length, 2, 4).transpose(1, 2) for length in (70 if case == "long" else 3, 5, 5)]

    def attend(query, key, value, mask):
        options = {"causal": {"is_causal": True}, "masked": {"attn_mask": mask}, "scaled": {"scale": 0.3}}
        return [F.scaled_dot_product_attention(query, key, value, **options.get(case, {}))]

    assert_lowered(with_gradients(attend, 3), [*inputs, mask], case != "long")


# Each is given a table [4, 3] and two ids. The numbers are the least and the greatest id that torch accepts.
BY_IDS = {
    "embedding": (lambda x, ids: F.embedding(ids, x), 0, 3),
    "index_select": (lambda x, ids: x.index_select(-1, ids), 0, 2),
    "gather": (lambda x, ids: x.gather(0, ids[None]), 0, 3),
    "scatter_": (lambda x, ids: x.clone().scatter_(1, ids[:, None], 2.0), 0, 2),
    "scatter_add": (lambda x, ids: x.scatter_add(1, ids[None], x), 0, 2),
    "index_add": (lambda x, ids: x.index_add(0, ids, x[:2]), 0, 3),
    "index_fill": (lambda x, ids: x.index_fill(0, ids, 1), -4, 3),
    "index": (lambda x, ids: x[:, ids], -3, 2),
    "index_put_": (lambda x, ids: x.clone().index_put_((ids,), x[0], accumulate=True), -4, 3),
    "take": (lambda x, ids: x.take(ids), -12, 11),
    "cross_entropy": (lambda x, ids: F.cross_entropy(x[:2], ids), 0, 2),
    "for pictures": (lambda x, ids: F.nll_loss(x.view(2, 6, 1, 1), ids.view(2, 1, 1)), 0, 5),
    "probabilities": (lambda x, ids: F.binary_cross_entropy(ids.double(), x[0, :2].sigmoid()), 0, 1),
}


@pytest.mark.parametrize("name", BY_IDS)
def test_values_are_checked_as_torch_checks_them(name):
    (function, least, most), x = BY_IDS[name], torch.randn(4, 3)
    valid = torch.tensor([least, most])
    graph = rewritten(function, [x, valid])
    assert_same(graph(x, valid), function(x, valid))
    for wrong in (least - 1, most + 1):
        with pytest.raises((IndexError, RuntimeError)):
            function(x, torch.tensor([0, wrong]))
        with pytest.raises((IndexError, RuntimeError), match=f"from {least} to {most} here, but got {wrong}"):
            graph(x, torch.tensor([0, wrong]))


def test_labels_may_be_ignored_and_are_checked_once():
    step = with_gradients(lambda x, labels: [F.cross_entropy(x, labels)], 1)
    inputs = [torch.randn(3, 4), torch.tensor([1, -100, 3])]
    graph = rewritten(step, inputs)
    assert graph.code.count("abreast.in_range") == 1
    assert_same(graph(*inputs), step(*inputs))


def test_ids_that_are_written_are_checked_again():
    def function(x, ids):
        return x[ids] + x[ids.add_(2)]

    graph = rewritten(function, [torch.randn(4), torch.tensor([1])])
    assert_same(graph(torch.arange(4.0), torch.tensor([1])), torch.tensor([4.0]))
    with pytest.raises(IndexError, match="here, but got 4"):
        graph(torch.arange(4.0), torch.tensor([2]))


def test_on_a_device_a_negative_id_is_made_too_large_with_no_wait():
    x, ids = torch.randn(4, 3, device=sim(1)[0]), torch.tensor([2, -1], device=sim(1)[0])
    assert ranges.Checks().before(Op(torch.ops.aten.embedding.default, (x, ids), {})).args[1].tolist() == [2, 4]
