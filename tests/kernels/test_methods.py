"""Every CPU method against the loop."""

import dataclasses
import functools
import itertools
from unittest import mock

import pytest
import torch
from hypothesis import given, settings

import abreast
from abreast._kernels import compositions, methods, native

from helpers.convolutions import GENERAL_METHODS, LAYOUTS, Case, cases, one_by_one, three_by_three, with_gradients

KERNELS = ["direct", "depthwise"]


def narrowed(vector_bytes):
    return mock.patch.object(native.library(), "vector_bytes", min(vector_bytes, native.library().vector_bytes))


@pytest.mark.parametrize("method", GENERAL_METHODS)
@settings(max_examples=60)
@given(case=cases())
def test_method_matches_the_loop(method, case, unchecked):
    case.check(method)


@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
@settings(max_examples=20)
@given(case=three_by_three())
def test_winograd_matches_the_loop(vector_bytes, case, unchecked):
    with narrowed(vector_bytes):
        case.check("winograd")


def test_winograd_refuses_other_filters():
    with pytest.raises(RuntimeError, match="needs a 3x3 filter, with stride and dilation 1"):
        Case((6, 6), (3, 3), options={"stride": (1, 2)}).check("winograd")


@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
@settings(max_examples=30)
@given(case=one_by_one(lengths=(3, 4, 3)))
def test_pointwise_matches_the_loop(vector_bytes, case, unchecked):
    with narrowed(vector_bytes):
        case.check("pointwise")


@pytest.mark.parametrize("case", [Case((6,), (2,)), *(Case((6,), (1,), options={k: 2}) for k in ("stride", "padding"))])
def test_pointwise_refuses_other_filters(case):
    with pytest.raises(RuntimeError, match="needs a 1x1 filter, with stride 1 and no padding"):
        case.check("pointwise")


@pytest.mark.parametrize("timed", [False, True])
@settings(max_examples=25)
@given(case=cases())
def test_the_chosen_method_matches_the_loop_and_none_fails_its_trial(timed, case, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", timed)
    with abreast.explain() as report:
        case.check()
    assert report.fallbacks == []


@pytest.mark.parametrize("method", KERNELS)
@pytest.mark.parametrize("vector_bytes", [16, 32])
@settings(max_examples=25)
@given(case=cases(dtypes=[torch.float32, torch.float64]))
def test_narrower_instruction_sets(method, vector_bytes, case, unchecked):
    with narrowed(vector_bytes):
        case.check(method)


# Drawn cases fit one tile. These need several, with a smaller one at the edge, along each axis in turn.
LARGE = {
    "rows": Case((75, 61), (3, 3), options={"padding": 1}),
    "long": Case((9001,), (5,), options={"padding": 7, "dilation": 3, "stride": 2}),
    "wide": Case((7, 2003), (5, 3), options={"padding": 2}),
    "planes": Case((5, 23, 311), (1, 3, 3), channels=(9, 20), count=1, samples=1, options={"padding": (1, 0, 2)}),
    "depth": Case((23, 15, 14), (3, 2, 3), samples=1, options={"padding": 1}),
    "samples": Case((5, 4), (3, 3), samples=301, options={"padding": 1}),
    "phases": Case((37, 41), (4, 3), transposed=True, options={"stride": (3, 2), "padding": 2, "output_padding": 1}),
    "patches": Case((240, 272), (16, 16), samples=1, options={"stride": 16}),
    "all padding": Case((3,), (2,), samples=1, options={"padding": 6000}),
    "channels": Case((5, 5), (3, 3), channels=(277, 131), count=2, samples=1, options={"padding": 1}),
    "columns": Case((30, 31), (1, 1), channels=(5, 203), count=2, samples=1),
    "powers of two": Case((16, 16), (1, 1), channels=(64, 64), count=2),
}


@pytest.mark.parametrize("layout", ["contiguous", "folded"])
@pytest.mark.parametrize(
    ("name", "method"),
    [*itertools.product(LARGE, KERNELS), *((name, "winograd") for name in LARGE if LARGE[name].taps[-2:] == (3, 3))],
)
def test_kernels_on_several_tiles(name, layout, method, unchecked):
    dataclasses.replace(LARGE[name], layouts=(layout, "contiguous", "contiguous", layout)).check(method)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("method", [*KERNELS, "winograd"])
def test_more_threads_than_weights(method, threads, unchecked):
    threads(7)
    case = Case((30, 29), (3, 3), channels=(11, 37), count=1, options={"padding": 1})
    case.check(method)
    tensors = case.tensors()
    incoming = torch.randn_like(case.twin(*tensors))
    first, second = (with_gradients(lambda *each: case.ours(*each, method=method), tensors, incoming) for _ in "12")
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("channels", [(19, 5), (5, 19), (131, 21)])
@pytest.mark.parametrize("pixels", [16, 17, 41, 4101])
def test_pointwise_on_several_tiles_with_any_number_of_threads(channels, pixels, threads, unchecked):
    case = Case((pixels,), (1,), channels, count=1)
    case.check("pointwise")
    tensors = case.tensors()
    incoming, results = torch.randn_like(case.twin(*tensors)), []
    for count in (1, 7):
        threads(count)
        results.append(with_gradients(functools.partial(case.ours, method="pointwise"), tensors, incoming)[:3])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
@pytest.mark.parametrize("place", range(3), ids=["input", "weight", "incoming"])
def test_pointwise_counts_a_value_once_where_vectors_overlap(value, place, unchecked):
    case = Case((19,), (1,), (10, 3), bias=False)
    tensors = case.tensors()
    tensors.append(torch.randn_like(case.twin(*tensors)))
    tensors[place][1, 1, ..., 0 if place == 1 else 15].view(-1)[1] = value
    *tensors, incoming = tensors
    results = with_gradients(functools.partial(case.ours, method="pointwise"), tensors, incoming)
    torch.testing.assert_close(results, with_gradients(case.twin, tensors, incoming), equal_nan=True)


@pytest.mark.parametrize("transposed", [False, True])
def test_unfold_in_parts(transposed, unchecked, monkeypatch):
    monkeypatch.setattr(compositions, "unfold_budget", lambda device: 16_000)
    Case((6, 6), (3, 3), count=7, transposed=transposed, options={"padding": 1}).check("unfold")


@pytest.mark.parametrize("method", [None, *methods.offered("cpu")])
@pytest.mark.parametrize("layout", LAYOUTS[:3])
@pytest.mark.parametrize(("channels", "groups"), [((3, 5), 1), ((1, 1), 3)])
def test_a_nan_stays_with_its_weight(method, layout, channels, groups):
    taps = (1, 1) if method == "pointwise" else (3, 3)
    case = Case((6, 7), taps, channels, 5, layouts=(layout, *["contiguous"] * 3), options={"groups": groups})
    tensors = case.tensors()
    incoming = torch.randn_like(case.twin(*tensors))
    expected = with_gradients(case.twin, tensors, incoming)
    for tensor in (*tensors, incoming):
        tensor[2] = torch.nan
    results = with_gradients(lambda *each: case.ours(*each, method=method), tensors, incoming)
    for result, wanted in zip(results, expected, strict=True):
        assert result[2].isnan().all()
        torch.testing.assert_close(result[[0, 1, 3, 4]], wanted[[0, 1, 3, 4]], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("method", [*KERNELS, "winograd"])
@pytest.mark.parametrize("value", [torch.inf, torch.nan, 3e38])
@pytest.mark.parametrize("place", ["input", "incoming"])
def test_extreme_values_reach_exactly_the_results_that_depend_on_them(method, value, place, unchecked):
    """Winograd's transforms would turn an infinity into NaN, spread NaN to other taps, and overflow."""
    case = Case((7, 6), (3, 3), (9, 9), count=2, bias=False)
    tensors = case.tensors()
    named = dict(zip(["input", "weight", "incoming"], [*tensors, case.twin(*tensors)], strict=True))
    *tensors, incoming = (tensor.uniform_(0.1, 0.2) for tensor in named.values())
    named[place][1].view(-1)[[0, 2]] = torch.tensor([value, -value])
    results = with_gradients(lambda *each: case.ours(*each, method=method), tensors, incoming)
    expected = with_gradients(case.twin, [tensor.double() for tensor in tensors], incoming)
    for result, wanted in zip(results, expected, strict=True):
        tolerance = 1e-5 * wanted.nan_to_num(0, 0, 0).abs().max().item()
        torch.testing.assert_close(result.double(), wanted, rtol=0, atol=tolerance, equal_nan=True)


@pytest.mark.parametrize("method", [*KERNELS, "winograd"])
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_weight_that_is_not_finite_stays_within_its_reach(method, value, transposed, unchecked):
    """In float64 torch multiplies a convolution's padding, as the kernels do, and nothing beyond a transposed one."""
    for stride, tap in itertools.product([1] if method == "winograd" else [1, 2], range(9)):
        options = {"stride": stride, "padding": int(not transposed)}
        case = Case((5, 4), (3, 3), count=2, transposed=transposed, dtype=torch.float64, options=options)
        tensors = case.tensors()
        incoming = torch.randn_like(case.twin(*tensors))
        tensors[1][1, 1, 1].view(-1)[tap] = value
        results = with_gradients(functools.partial(case.ours, method=method), tensors, incoming)
        torch.testing.assert_close(results, with_gradients(case.twin, tensors, incoming), equal_nan=True)


def test_n_strides_and_dtype_may_change_at_every_step():
    """What is remembered of one call must not be used for another that differs in any of them."""
    for count, layout, dtype in itertools.product((2, 3), LAYOUTS, (torch.float32, torch.float64)):
        Case((4, 4), (3, 3), (3, 3), count, dtype=dtype, layouts=(layout,) * 4).check("direct")
