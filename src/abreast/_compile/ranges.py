"""Puts back the checks of values that torch's kernels make, and Inductor's code does not.

Its embedding takes an id of -1 for the last row, and on several CPU threads an index out of range ends the process.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast import _torch
from abreast._compile.operators import name_of
from abreast._ops.op import Op

_ALONG_A_DIM = (
    "index_select gather scatter scatter_add scatter_reduce index_add index_copy index_reduce index_fill".split()
)
_BY_TENSORS = ("index", "index_put", "_index_put_impl")
_LOSSES = "nll_loss_forward nll_loss2d_forward nll_loss_backward nll_loss2d_backward multi_margin_loss".split()
_CHECKED = {*_ALONG_A_DIM, *_BY_TENSORS, *_LOSSES, "embedding", "take", "put", "binary_cross_entropy"}
_ONE_TABLE = " In an Ensemble, the members' tables count as one, and any bad id as the one after its last."


class _Range(NamedTuple):
    """Values lie from `least` to `most`, or are `ignored`."""

    least: int
    most: int
    ignored: int | None = None


def covers(func: Any) -> bool:
    return name_of(func).removesuffix("_") in _CHECKED


def _ranges(name: str, op: Op) -> Iterator[tuple[Tensor, _Range]]:
    if name == "embedding":
        yield op.args[1], _Range(0, len(op.args[0]) - 1)
    elif name in _ALONG_A_DIM:
        size = op.args[0].shape[op.args[1]] if op.args[0].ndim else 1
        yield op.args[2], _Range(-size if name == "index_fill" else 0, size - 1)
    elif name in _BY_TENSORS:
        sizes = iter(op.args[0].shape)
        for index in op.args[1]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            covered = [next(sizes) for _ in range(index.ndim if is_mask else 1)]
            if index is not None and not is_mask:
                yield index, _Range(-covered[0], covered[0] - 1)
    elif name in ("take", "put"):
        yield op.args[1], _Range(-op.args[0].numel(), op.args[0].numel() - 1)
    elif name in _LOSSES:
        scores, target = op.args[name.endswith("backward") :][:2]
        yield target, _Range(0, scores.shape[min(1, scores.ndim - 1)] - 1, op.get("ignore_index"))
    elif name == "binary_cross_entropy":
        yield from ((x, _Range(0, 1)) for x in op.args[:2])


class Checks:
    """Adds the checks to one graph. A tensor is checked once, unless the graph writes to it."""

    def __init__(self) -> None:
        self._checked: dict[tuple[int, _Range], tuple[Tensor, int, Tensor]] = {}

    def before(self, op: Op) -> Op:
        """`op` on checked tensors. So it cannot run before the check, and nor can what follows from it."""
        name = name_of(op.func).removesuffix("_")
        for tensor, allowed in list(_ranges(name, op)):
            if tensor.numel():
                checked, written = self._check(name, tensor, allowed), op.written()
                op = op.mapped(lambda x: checked if x is tensor and not any(x is y for y in written) else x)  # noqa: B023
        return op

    def _check(self, name: str, x: Tensor, allowed: _Range) -> Tensor:
        if not x.is_cpu:  # Triton's kernels assert on the device as torch's do, but not for a negative index.
            is_wrapped = allowed.least == 0 and not x.is_floating_point()
            is_wrong = x < 0 if allowed.ignored is None else (x < 0) & (x != allowed.ignored)
            return x.masked_fill(is_wrong, max(allowed.most, allowed.ignored or 0) + 1) if is_wrapped else x
        key = id(x), allowed
        if key not in self._checked or self._checked[key][1] != _torch.version(x):
            self._checked[key] = x, _torch.version(x), torch.ops.abreast.in_range(x, name, *allowed)
        return self._checked[key][2]


def _in_range(x: Tensor, name: str, least: int, most: int, ignored: int | None) -> Tensor:
    found = torch.aminmax(x if ignored is None else x.masked_fill(x == ignored, least))
    for value in map(Tensor.item, found):
        if not least <= value <= most:
            kind = RuntimeError if x.is_floating_point() else IndexError
            message = f"{name} takes values from {least} to {most} here, but got {value}."
            raise kind(message + _ONE_TABLE if name == "embedding" else message)
    return x.clone()


def _same(x: Tensor, *_: Any) -> Tensor:
    return x.clone()


_library = torch.library.Library("abreast", "FRAGMENT")
_library.define("in_range(Tensor x, str name, int least, int most, int? ignored) -> Tensor")
_library.impl("in_range", _torch.keeps_its_errors(_in_range), "CPU")
torch.library.register_fake("abreast::in_range", _same, lib=_library)
