"""How a method is chosen, checked and remembered."""

import contextlib
import hashlib
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch import nn

import abreast
from abreast._kernels import availability, choice, compositions, methods, native, trial
from abreast._kernels.problem import Problem, precisions

from helpers.convolutions import Case, with_gradients

pytestmark = pytest.mark.usefixtures("forgetful")
CASE = Case((6, 6), (3, 3), (8, 8), options={"padding": 1})


@pytest.fixture
def trials(monkeypatch):
    """The made-up problems on which methods are checked or timed."""
    problems = []

    def counted(*arguments):
        made = trial.Trial(*arguments)
        problems.append(made.problem)
        return made

    monkeypatch.setattr(choice, "Trial", counted)
    return problems


@pytest.fixture
def clock(monkeypatch):
    """Asks for timing, and makes the seconds up: 1 unless the test says otherwise. `timed` lists what was asked for."""

    class Clock(dict):
        def seconds(self, name):
            self.timed.append(name)
            return self.get(name, 1.0)

    clock = Clock()
    clock.timed = []
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.setattr(trial.Trial, "_seconds", lambda self, name: clock.seconds(name))
    return clock


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@contextlib.contextmanager
def by_default():
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


def used(case=CASE, method=None):
    """The methods that serve a checked forward and backward."""
    with abreast.explain() as report:
        case.check(method)
    return {method for _, method in report.kernels}


def replace(monkeypatch, name, run):
    monkeypatch.setitem(methods.METHODS, name, methods.METHODS[name]._replace(run=run))


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (Case((8, 8), (3, 3), (16, 16)), {"winograd"}),
        (Case((5, 5), (3, 3), (16, 16), options={"padding": 1}), {"direct"}),  # Its patches would overhang.
        (Case((8, 8), (3, 3), (16, 16), options={"stride": 2}), {"direct"}),
        (Case((8, 8), (3, 3), (4, 4), count=16, dtype=torch.bfloat16), {"depthwise"}),
        (Case((8, 8), (3, 3), (4, 4), count=1), {"direct"}),  # Too few weights for a vector.
        (Case((8, 8), (1, 1), (40, 3)), {"pointwise"}),
        (Case((8, 8), (1, 1), (40, 40)), {"pointwise", "direct"}),
        (Case((8, 8), (1, 1), (16, 16), layouts=("channels_last",) * 4), {"direct"}),
        (Case((1, 1), (1, 1), (16, 16)), {"direct"}),
    ],
)
def test_by_default_the_shape_decides(case, expected, clock):
    clock["loop"] = 0.1
    with by_default():
        assert used(case) == expected
    assert clock.timed == []


def test_an_ensemble_on_30_sizes_checks_each_layer_once_on_a_miniature(trials, clock):
    def member():
        return nn.Sequential(nn.Conv2d(3, 32, 5), nn.MaxPool2d(2), nn.Conv2d(32, 32, 3, 2, 1), nn.Conv2d(32, 64, 1))

    ensemble = abreast.Ensemble([member() for _ in range(2)])
    with by_default():
        for size in range(8, 38):
            ensemble(torch.randn(2, 3, size, size + 1)).sum().backward()
    assert clock.timed == []
    assert len(trials) == 8  # Three roles of three layers, but for the gradient of the images.
    assert max(problem.flops for problem in trials) < 2e7


def digest_of_a_seeded_run(sizes):
    """The bits of results and gradients. Sizes that a timed choice would treat alike take different methods here."""
    digests = {}
    for size, taps, channels in [(size, *layer) for size in sizes for layer in [(3, 16), (3, 1), (1, 8)]]:
        torch.manual_seed(0)
        case = Case((size, size), (taps, taps), (channels, channels), options={"padding": taps // 2, "groups": 2})
        tensors = case.tensors()
        results = with_gradients(case.ours, tensors, torch.randn_like(tensors[0]))
        digests[size, taps, channels] = [result.flatten().tolist() for result in results]
    return hashlib.sha256(repr(sorted(digests.items())).encode()).hexdigest()


def test_another_process_gives_the_same_bits_whatever_it_ran_before():
    folders = [str(folder) for folder in Path(__file__).parents[:2]]
    script = f"import sys; sys.path += {folders}; import test_choice; print(test_choice.digest_of_a_seeded_run([8, 5]))"
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert printed.strip() == digest_of_a_seeded_run([5, 8])


def test_torch_s_grouped_convolution_is_checked_at_the_size_that_it_will_run(trials, monkeypatch):
    """Its libraries have other kernels for other sizes, and some of them let a NaN into the next group."""
    replace(monkeypatch, "direct", fails_to_build)
    assert used(Case((30, 31), (3, 3), (8, 8), options={"padding": 1})) == {"grouped"}
    assert [problem.shapes[0][3:] for problem in trials] == [(7, 9), (30, 31)] * 3


@pytest.mark.parametrize("fastest", methods.offered("cpu"))
def test_the_fastest_wins(fastest, clock):
    clock[fastest] = 0.9
    assert used(Case((6, 6), (1, 1)) if fastest == "pointwise" else CASE) == {fastest}


def test_only_a_new_kind_of_problem_is_timed(clock):
    used()
    clock.timed.clear()
    for count, size in [(1, 6), (2, 6), (50, 6), (3, 7)]:
        used(Case((size, 6), (3, 3), (8, 8), count, options={"padding": 1}))
    assert clock.timed == []
    used(Case((6, 6), (3, 3), (8, 9), options={"padding": 1}))
    assert clock.timed


def test_deterministic_mode_ignores_the_clock(clock):
    clock["loop"] = 0.1
    with deterministic():
        assert used() == {"direct"}
        assert used(Case((6, 6), (3, 3), (1, 1), options={"groups": 4})) == {"depthwise"}
    assert clock.timed == []
    assert used() == {"loop"}
    with deterministic():
        assert used() == {"direct"}


def test_forcing_holds_for_the_gradients_too(clock, monkeypatch):
    with abreast.explain() as report:
        CASE.check("unfold")
    assert report.kernels == {(name, "unfold"): 1 for name in ("conv2d", "conv_transpose2d", "conv2d_weight")}
    monkeypatch.setenv("ABREAST_CONV_METHOD", "loop")
    assert used() == {"loop"}
    assert used(method="grouped") == {"grouped"}
    assert clock.timed == []
    monkeypatch.setenv("ABREAST_CONV_METHOD", "quick")
    with pytest.raises(ValueError, match=r"ABREAST_CONV_METHOD must be one of direct, .* but is 'quick'"):
        used()


def fails_to_build(problem):
    raise ImportError("no compiler")


def misses_one_product(problem):
    result = compositions.loop(problem)
    result[(-1,) * result.ndim] += 1
    return result


def leaks_nans(problem):
    result = compositions.loop(problem)
    return result + 0 * result.roll(1, 0)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, deterministic, by_default])
@pytest.mark.parametrize(
    ("run", "reason"),
    [(fails_to_build, "no compiler"), (misses_one_product, "differed from the reference by 1"), (leaks_nans, "NaN")],
)
def test_a_faulty_method_never_reaches_a_result(run, reason, mode, clock, monkeypatch):
    replace(monkeypatch, "direct", run)
    clock["direct"] = 0.1
    with mode(), abreast.explain() as report:
        assert "direct" not in used()
    assert report.fallbacks
    assert all("without the method 'direct'" in each.how and reason in each.how for each in report.fallbacks)
    with pytest.raises(RuntimeError, match=f"'direct' cannot be used here.*{reason}"):
        used(method="direct")


def test_without_the_cpu_kernels_compositions_serve_and_explain_says_so(monkeypatch, tmp_path):
    with pytest.raises(OSError, match="not built") as missing:
        native.Library(tmp_path)
    monkeypatch.setattr(native, "_load", lambda: str(missing.value))
    with abreast.explain() as report:
        assert used() == {"grouped"}
        assert used(Case((6, 6), (1, 1))) == {"unfold"}
    assert "install GCC or Clang" in str(report)
    faults = availability(torch.device("cpu"))
    assert [name for name, fault in faults.items() if fault] == ["direct", "depthwise", "winograd", "pointwise"]
    assert "install GCC or Clang" in faults["direct"]


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_every_method_is_available(device):
    assert availability(torch.device(device)) == dict.fromkeys(methods.offered(device))


def test_methods_are_timed_without_the_trial_s_nans(monkeypatch):
    """Winograd's method does its work twice when it meets one."""
    clean = []
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.setattr(trial.Trial, "_seconds", lambda self, _: clean.append(self.problem.operands) or 1.0)
    used()
    assert clean and all(tensor.isfinite().all() for pair in clean for tensor in pair)


@pytest.mark.parametrize("timed", [False, True])
def test_no_memory_for_a_trial_is_not_remembered(timed, clock, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", timed)

    def no_memory(problem):
        raise torch.OutOfMemoryError

    clock["direct"] = 0.1
    with monkeypatch.context() as patch:
        replace(patch, "direct", no_memory)
        assert used() == {"grouped"}
    assert used() == {"direct"}


@pytest.mark.parametrize("timed", [False, True])
def test_a_trial_leaves_no_trace(timed, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", timed)
    tensors = CASE.tensors()
    copies, state = [tensor.clone() for tensor in tensors], torch.get_rng_state()
    with abreast.explain() as report, torch.device("meta"):
        output = CASE.ours(*tensors)
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(tensors, copies, rtol=0, atol=0)
    assert report.flops["cpu"] == 2 * output.numel() * 72
    assert report.kernels.total() == 1
    assert report.fallbacks == []


@pytest.mark.parametrize("timed", [False, True])
def test_threads_that_meet_a_new_shape_together_try_it_once(timed, trials, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", timed)
    results, tensors = [], CASE.tensors()
    threads = [threading.Thread(target=lambda: results.append(CASE.ours(*tensors))) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(trials) == 1
    torch.testing.assert_close(results, [CASE.twin(*tensors)] * 4, rtol=1e-4, atol=1e-4)


def test_during_capture_only_what_passed_before_runs():
    input, weight, _ = CASE.tensors()
    problem = Problem(input, weight, None, None, input.shape, "contiguous", (1, 1), (1, 1), (1, 1), 1)
    for faults, expected in [
        ({}, "grouped"),
        ({"direct": "wrong"}, "grouped"),
        ({"loop": None, "direct": None}, "direct"),
    ]:
        assert choice._during_capture(problem, choice.TIMED, choice._Record(faults)) == expected
    timed = choice._Record({"loop": None, "direct": None}, fastest="loop")
    assert [choice._during_capture(problem, each, timed) for each in (choice.TIMED, choice.FIXED)] == ["loop", "direct"]
    with pytest.raises(RuntimeError, match="once before capturing"):
        choice._during_capture(problem, "direct", choice._Record())


@contextlib.contextmanager
def precision(settings, value):
    before, settings.fp32_precision = settings.fp32_precision, value
    try:
        yield
    finally:
        settings.fp32_precision = before


@pytest.mark.parametrize("allowed", [False, True])
def test_tf32_follows_both_of_torch_s_switches(allowed, monkeypatch):
    with precision(torch.backends.cudnn.conv, "tf32" if allowed else "ieee"):
        assert (precisions("cuda")[0] == "tf32") == allowed
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", allowed)
    assert (precisions("cuda")[0] == "tf32") == allowed


def test_exact_methods_are_not_blamed_for_torch_s_coarse_convolutions(monkeypatch):
    def coarse(problem, first, *rest, exact=compositions._ordinary):
        return exact(problem, first, *rest) * (1.001 if first.dtype == torch.float32 else 1)

    monkeypatch.setattr(compositions, "_ordinary", coarse)
    monkeypatch.setattr(trial, "precisions", lambda device: ("tf32", "ieee"))
    assert set(availability(torch.device("cpu")).values()) == {None}


def test_coarse_matrix_products_do_not_serve_convolutions(clock):
    clock["unfold"] = 0.1
    assert used() == {"unfold"}
    with precision(torch.backends.mkldnn.matmul, "bf16"):
        assert "unfold" not in used()


@pytest.mark.parametrize("options", [{"stride": 5000}, {"dilation": 3000, "padding": 3000}])
def test_sparse_filters_are_left_to_torch(options, clock):
    case = Case((4, 4), (3, 3), dtype=torch.float64, options=options)
    clock["direct"] = 0.1
    assert not used(case) & {"direct", "depthwise"}
    with deterministic():
        assert used(case) == {"grouped"}
    with pytest.raises(RuntimeError, match="too large for the CPU kernels"):
        used(case, "direct")
