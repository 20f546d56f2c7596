"""The Triton kernels: their arithmetic under the interpreter, and that they compile for real GPUs.

Neither shows speed, or what a GPU's own instructions give. With a GPU, the arithmetic is checked on it instead.
"""

import dataclasses
import functools
import importlib
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import example, given, settings
from torch.autograd import gradcheck, gradgradcheck

import abreast
from abreast._kernels import choice, methods
from abreast._kernels.problem import Problem
from abreast._kernels.trial import Trial

from helpers.convolutions import DTYPES, Case, cases, with_gradients

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton runs on Linux only")
MODULES = {"triton": "dense", "triton_depthwise": "depthwise"}
METHODS = list(MODULES)
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cuda" if torch.cuda.is_available() and not INTERPRETED else "cpu"
# Triton reads TRITON_INTERPRET when it is first imported, so interpreted tests need a process of their own.
CAN_RUN = INTERPRETED or DEVICE == "cuda"


@pytest.fixture(autouse=True)
def _offered(unchecked, monkeypatch):
    for name in METHODS:
        monkeypatch.setitem(methods.METHODS, name, methods.METHODS[name]._replace(device=DEVICE))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture(autouse=True)
def _mended_interpreter(monkeypatch):
    """Triton 3.6's interpreter takes `int` of a vector of one for each loop's bound, which NumPy 2.4 refuses."""
    if INTERPRETED and pytest.importorskip("triton").__version__.startswith("3.6."):
        from triton.runtime import interpreter

        def patch(tensor, scope, stock=interpreter._patch_lang_tensor):
            stock(tensor, scope)
            scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

        monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch)


# The interpreter computes with NumPy, which warns about the lanes that a GPU computes and throws away.
@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("method", METHODS)
class TestArithmetic:
    __test__ = CAN_RUN

    @settings(max_examples=4)
    @given(case=cases(dtypes=[*DTYPES[:2], torch.float16], channels=(1, 2, 3), lengths=(20, 5, 3), counts=(1, 2)))
    @example(case=Case((5, 4), (2, 3), count=2, transposed=True, options={"stride": (4, 3), "dilation": 2}))
    def test_matches_the_loop(self, method, case):
        case.check(method, DEVICE)

    @pytest.mark.sweep
    @settings(max_examples=20)
    @given(case=cases(dtypes=[*DTYPES[:2], torch.float16], channels=(1, 2, 5), lengths=(30, 6, 3), counts=(1, 3)))
    def test_matches_the_loop_on_more_cases(self, method, case):
        case.check(method, DEVICE)

    @pytest.mark.sweep
    def test_gradcheck(self, method):
        case = Case((4,), (2,), (2, 2), count=2, samples=1, dtype=torch.float64, options={"padding": 1})
        function = functools.partial(case.ours, method=method)
        tensors = [tensor.to(DEVICE).requires_grad_() for tensor in case.tensors()]
        assert gradcheck(function, tensors, fast_mode=True)
        assert gradgradcheck(function, tensors, fast_mode=True)

    def test_several_blocks_on_each_axis(self, method):
        channels = (23, 67) if method == "triton" else (2, 5)
        Case((70,), (3,), channels, count=2, options={"padding": 1}).check(method, DEVICE)

    def test_rows_that_are_multiples_of_sixteen(self, method):
        Case((2, 16), (1, 3), count=2, samples=1, options={"padding": (0, 1)}).check(method, DEVICE)

    def test_split_sums_and_wide_offsets(self, method, monkeypatch):
        monkeypatch.setattr("abreast._kernels.gpu.launch._FEWEST_PIXELS", 32)
        monkeypatch.setattr("abreast._kernels.gpu.launch._NARROW_OFFSETS", 0)
        Case((9, 13), (2, 2), count=2, options={"stride": (1, 2)}).check(method, DEVICE)

    def test_more_programs_than_a_grid_holds(self, method, monkeypatch):
        monkeypatch.setattr("abreast._kernels.gpu.launch._MOST_PROGRAMS", 0)
        with abreast.explain() as report:
            Case((5,), (2,), count=2).check(method, DEVICE)
        assert {each.operator for each in report.fallbacks} == {"conv1d", "conv_transpose1d", "conv1d_weight"}

    def test_operands_that_do_not_fit_are_refused(self, method):
        input, weight = torch.ones(2, 1, 3, 5, device=DEVICE), torch.ones(1, 4, 3, 2, device=DEVICE)
        with pytest.raises(ValueError, match="do not fit"):
            torch.ops.abreast.convolve(input, weight, None, None, [2, 1, 4, 4], "contiguous", [1], [0], [1], 1, method)

    @pytest.mark.sweep
    def test_a_trial_checks_the_offsets_that_its_problem_will_use(self, method, monkeypatch):
        kernel, variants = importlib.import_module(f"abreast._kernels.gpu.{MODULES[method]}").slide, []
        monkeypatch.setattr(kernel, "run", lambda *a, run=kernel.run, **k: variants.append(k["INDEX"]) or run(*a, **k))
        for count in (2, 2**30):
            input, weight = (torch.ones(1, 1, 1, size, device=DEVICE).expand(count, 1, 1, size) for size in (3, 2))
            problem = Problem(input, weight, None, None, (count, 1, 1, 2), "contiguous", (1,), (0,), (1,), 1)
            assert Trial(problem).fault(method) is None
            variants.append(choice._traits(problem).kind)
        assert list(map(str, variants[::2])) == ["int32", "int64"]
        assert variants[1] != variants[3]

    def test_tf32_rounds_and_keeps_nans_to_their_weight(self, method, monkeypatch):
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
        case = Case((4,), (1,), (1, 1), count=2, bias=False)
        input, weight = torch.full((2, 2, 1, 4), 1 + 3 / 4096), torch.ones(2, 1, 1, 1)
        input[1] = torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(torch.float32)  # The NaN that GPUs make.
        output = case.ours(input.to(DEVICE), weight.to(DEVICE), method=method)
        assert output[0].eq(1 + (4 if method == "triton" else 3) / 4096).all()
        assert output[1].isnan().all()


@pytest.mark.skipif(CAN_RUN, reason="TestArithmetic runs in this process")
@pytest.mark.parametrize("marks", ["not sweep", pytest.param("sweep", marks=pytest.mark.sweep)])
def test_arithmetic_under_the_interpreter(marks):
    command = [sys.executable, "-m", "pytest", "-qm", marks, "-p", "no:cacheprovider", f"{__file__}::TestArithmetic"]
    run = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


PLAIN = Case((40, 40), (3, 3), (64, 64), count=1, samples=1, options={"padding": 1})
STRIDED = Case((5, 6, 7), (3, 2, 3), transposed=True, options={"stride": 2, "groups": 2})
# Shared memory that a program may use, in bytes.
SHARED = {80: 163 << 10, 90: 227 << 10}


@pytest.fixture
def compile_for(monkeypatch):
    """Runs a case's launches as far as compiling them for an architecture, and returns the compiled kernels."""
    import triton
    from triton.backends.compiler import GPUTarget

    def compile_for(architecture, method, case, checks=True):
        target, compiled, run = GPUTarget("cuda", architecture, 32), [], triton.JITFunction.run
        # Triton keeps compiled kernels by device, so each architecture plays one.
        driver = SimpleNamespace(
            get_current_target=lambda: target, get_current_device=lambda: -architecture, get_current_stream=lambda _: 0
        )
        monkeypatch.setattr(type(triton.runtime.driver), "active", driver)
        monkeypatch.setattr(
            triton.JITFunction, "run", lambda *a, **k: compiled.append(run(*a, **{**k, "warmup": True}))
        )
        tensors = case.tensors()
        incoming = torch.ones_like(case.twin(*(tensor.float() for tensor in tensors)))
        with_gradients(
            lambda *each: case.ours(*each, method=method), [t.to(DEVICE) for t in tensors], incoming.to(DEVICE)
        )
        assert len(compiled) == 3
        for kernel in compiled if checks else ():
            assert kernel.asm["cubin"] and kernel.metadata.shared <= SHARED[architecture]
        return compiled

    return compile_for


@pytest.mark.parametrize(
    ("architecture", "method", "case", "dtype", "instruction"),
    [
        (80, "triton", PLAIN, torch.float32, "tf32"),
        (90, "triton", STRIDED, torch.bfloat16, "mma"),
        (80, "triton_depthwise", STRIDED, torch.bfloat16, "fma"),
        (90, "triton_depthwise", PLAIN, torch.float32, "fma"),
    ],
)
def test_compiles(architecture, method, case, dtype, instruction, compile_for, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    kernels = compile_for(architecture, method, dataclasses.replace(case, dtype=dtype))
    assert all(instruction in kernel.asm["ptx"] for kernel in kernels)


@pytest.mark.parametrize("method", METHODS)
def test_a_layer_needs_two_kernels_for_each_role_whatever_its_images(method, compile_for, monkeypatch):
    """One loads rows whose width is a multiple of 16, and the other any. Here Triton only says which it would need."""
    import triton

    needed = set()
    monkeypatch.setattr(triton.JITFunction, "_do_compile", lambda self, key, *args: needed.add((self, key)))
    for count, height, width in [(2, 33, 35), (16, 48, 34), (3, 40, 40), (32, 64, 63), (2, 35, 48), (16, 64, 64)]:
        case = Case((height, width), (3, 3), (4, 4), count=count, samples=1, options={"padding": 1})
        compile_for(70, method, case, checks=False)
    assert len(needed) == 2 * 3


@pytest.mark.sweep
@pytest.mark.parametrize("architecture", SHARED)
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "case", [PLAIN, STRIDED, Case((1,), (1,), (1, 1), 1, 1, bias=False)], ids=["plain", "strided", "ones"]
)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_compiles_for_every_dtype_without_tf32(architecture, method, case, dtype, compile_for):
    kernels = compile_for(architecture, method, dataclasses.replace(case, dtype=dtype))
    assert not any(".tf32" in kernel.asm["ptx"] for kernel in kernels)
