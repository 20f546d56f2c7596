"""The methods that can serve a problem, and which of them are worth choosing."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from abreast._kernels import compositions, native
from abreast._kernels.problem import Problem, precisions, strides_of


class Method(NamedTuple):
    """`run` is right for every problem on `device` (any, if None). It is chosen only where `suits` holds."""

    run: Callable[[Problem], Tensor]
    device: str | None = None
    suits: Callable[[Problem], bool] = lambda problem: True


def _triton(module: str) -> Callable[[Problem], Tensor]:
    """Triton is slow to import and may be absent, so its kernels load when they are first tried."""
    return lambda problem: importlib.import_module(f"abreast._kernels.gpu.{module}").launch(problem)


def _has_few_channels(problem: Problem) -> bool:
    return min(problem.group_channels) <= 8 and max(problem.group_channels) <= 64


def _packs_across_groups(problem: Problem) -> bool:
    """`depthwise` packs a vector for each element, which must stay near the cache. `direct` fills its vectors at 16."""
    return _packs_well(problem) and min(problem.group_channels) < 16 and max(problem.group_channels) <= 512


def _packs_well(problem: Problem) -> bool:
    """The CPU kernels pack all that lies between taps and between pixels, whether it is read or not."""
    return native.footprint(problem) <= 64 * math.prod(problem.shapes[1][3:])


def _transforms_well(problem: Problem) -> bool:
    """Winograd's transforms pay for themselves only with enough channels."""
    return native.is_three_by_three(problem) and min(problem.group_channels) >= 8


def _unfolds_well(problem: Problem) -> bool:
    like = problem.operands[0]
    conv, matmul = precisions(like.device.type)
    if like.itemsize == 4 and matmul in ("tf32", "bf16") and matmul != conv:
        return False  # The user allowed less precision in matrix products, not in convolutions.
    fits = compositions.unfolded_bytes(problem) <= compositions.unfold_budget(like.device)
    return (fits or problem.is_pointwise) and problem.group_channels != (1, 1)


METHODS = {
    "direct": Method(native.direct, "cpu", _packs_well),
    "depthwise": Method(native.depthwise, "cpu", _packs_across_groups),
    "winograd": Method(native.winograd, "cpu", _transforms_well),
    "pointwise": Method(native.pointwise, "cpu", lambda problem: problem.is_pointwise),
    "triton": Method(_triton("dense"), "cuda", lambda problem: problem.group_channels != (1, 1)),
    "triton_depthwise": Method(_triton("depthwise"), "cuda", _has_few_channels),
    "grouped": Method(compositions.grouped),
    "unfold": Method(compositions.unfold, None, _unfolds_well),
    "loop": Method(compositions.loop),
}


def offered(device: str) -> list[str]:
    """The methods for a type of device."""
    return [name for name, method in METHODS.items() if method.device in (None, device)]


def has_own(device: str) -> bool:
    """Whether some method is just for this type of device. On others, torch's grouped convolution runs unchecked."""
    return any(method.device == device for method in METHODS.values())


def run(name: str, problem: Problem) -> Tensor:
    """A method's result, in the problem's layout and with memory of its own."""
    result = METHODS[name].run(problem)
    if METHODS[name].device is not None:
        return result  # The project's own kernels write into `problem.empty()`.
    strides = strides_of(problem.shape, problem.layout)
    fits = all(size == 1 or a == b for size, a, b in zip(problem.shape, result.stride(), strides, strict=True))
    if not fits or result.storage_offset() or result.untyped_storage().nbytes() > result.nbytes:
        return problem.empty().copy_(result)
    # Not a view: autograd forbids writing in place to one that an operator returns, as ReLU(inplace=True) would.
    return result.new_empty(0).set_(result.untyped_storage(), 0, problem.shape, strides)
