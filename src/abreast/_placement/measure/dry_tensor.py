"""Tensors that are on a device and take no memory, for a dry run.

Meta tensors would miss autocast and the device's choice of kernels. Torch's fake tensors see both, but cost several
times as much per kernel, which is too slow for an unrolled RNN, and fail when the model reads a mask or a length.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._devices import CPU
from abreast._dispatch.shell import StandIn
from abreast._ops.op import Op
from abreast._ops.operands import map_operands, tensors_in

_META = torch.device("meta")
# The host computes the values that control flow may read: masks, indices and lengths, and a few scalars.
_MOST_INTEGERS = 1 << 20
_MOST_FLOATS = 16
_UNINITIALIZED = frozenset("empty empty_like empty_strided empty_permuted new_empty new_empty_strided".split())


class NeedsData(RuntimeError):
    """The model's control flow depends on values that a dry run does not have."""


class DryTensor(StandIn):
    """Only `DryRun.run` can compute with it."""

    __torch_function__ = _torch.no_torch_function  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(
            "This tensor has no data: the model stored it during the dry run in which abreast measured the model. "
            "Clear the cache or global that holds it, or make the plan on a copy of the model."
        )

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"<dry run: {self.dtype} {list(self.shape)}>"

    def __format__(self, _: str) -> str:
        return repr(self)


@cache
def is_view(func: Any) -> bool:
    """Whether a dispatcher operator only changes how memory is read, as `view` and `t_` do."""
    return func.is_view or torch.Tag.inplace_view in func.tags or func is _torch.UNSAFE_VIEW


def _base_name(kernel: Any) -> str:
    return kernel.overloadpacket.__name__


def is_uninitialized(kernel: Any) -> bool:
    """Whether a dispatcher operator only allocates its result, as `empty` does."""
    return _base_name(kernel) in _UNINITIALIZED


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, (list, tuple)):
        return tuple([_signature(item) for item in value])
    return (value, type(value)) if isinstance(value, (int, float)) else value  # 1, 1.0 and True promote differently.


def _run_on(device: torch.device, op: Op, operand: Callable[[Tensor], Tensor]) -> Any:
    changes = {"device": device, "pin_memory": None} if "device" in op.kwargs else {}
    return Op(op.func, op.args, {key: changes.get(key, item) for key, item in op.kwargs.items()}).run(operand)


def _meta_like(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)


def _gru_cell(inputs: Tensor, hidden: Tensor, state: Tensor, *_: Any) -> Any:
    return state.new_empty(state.shape), state.new_empty(len(state), 5 * state.shape[1])


def _gru_cell_backward(grad: Tensor, workspace: Tensor, has_bias: bool) -> Any:
    rows, width = grad.shape
    biases = [grad.new_empty(3 * width) if has_bias else None for _ in range(2)]
    return grad.new_empty(rows, 3 * width), grad.new_empty(rows, 3 * width), grad.new_empty(rows, width), *biases


# Kernels that only CUDA chooses, and that torch 2.13 cannot run on `meta`.
_SHAPES: dict[str, Callable[..., Any]] = {
    "aten::_thnn_fused_gru_cell": _gru_cell,
    "aten::_thnn_fused_gru_cell_backward": _gru_cell_backward,
    "aten::cudnn_grid_sampler": lambda x, grid: x.new_empty(*x.shape[:2], *grid.shape[1:3]),
    "aten::cudnn_grid_sampler_backward": lambda x, grid, _: (x.new_empty(x.shape), grid.new_empty(grid.shape)),
}


class DryRun:
    """Makes dry tensors and runs kernels on them. Call it below autograd, from a dispatch mode.

    With `all_values`, the host computes every value, and not only those that control flow is likely to read.
    """

    def __init__(self, all_values: bool = False) -> None:
        self.all_values = all_values
        self._shapes: dict[Hashable, Any] = {}
        self._values: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # By the dry tensor's storage.

    def _keeps_values(self, tensor: Tensor) -> bool:
        is_float = tensor.is_floating_point() or tensor.is_complex()
        return self.all_values or tensor.numel() <= (_MOST_FLOATS if is_float else _MOST_INTEGERS)

    def like(self, tensor: Tensor, device: torch.device) -> Tensor:
        """A dry tensor with the shape, strides and dtype of `tensor`."""
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            raise NeedsData("a dry run holds dense tensors only")
        return _torch.new_without_memory(DryTensor, tensor.shape, tensor.stride(), tensor.dtype, device)

    def copy(self, tensor: Tensor, device: torch.device) -> Tensor:
        """A dry tensor for `tensor`. It keeps the values if the model's control flow is likely to read them."""
        dry = self.like(tensor, device)
        if self._keeps_values(tensor) and (value := self.value(tensor)) is not None:
            with _torch.no_dispatch():
                span = dry.untyped_storage().nbytes() // tensor.element_size()
                memory = value.detach().as_strided([span], [1]).to(CPU, copy=True)
            self._values[dry.untyped_storage()] = memory.untyped_storage()
        return dry

    def fill_in(self, op: Op, result: Any) -> None:
        """If the device's kernels for the torch function `op` left `result` without values, have the host find them."""
        missing = [x for x in tensors_in(result) if isinstance(x, DryTensor) and self.value(x) is None]
        if not missing or any(self.value(x) is None for x in op.tensors()):
            return
        with _torch.no_dispatch(), torch.no_grad():
            for dry, value in zip(tensors_in(result), tensors_in(_run_on(CPU, op, self.value)), strict=True):  # type: ignore[arg-type]
                if any(dry is x for x in missing):
                    self._values[dry.untyped_storage()] = torch.UntypedStorage(dry.untyped_storage().nbytes())
                    self.value(dry).copy_(value)  # type: ignore[union-attr]

    def value(self, tensor: Tensor) -> Tensor | None:
        """The real tensor behind `tensor`, if it is known."""
        if not isinstance(tensor, DryTensor):
            return None if tensor.is_meta or _torch.has_own_kernels(tensor) else tensor
        memory = self._values.get(tensor.untyped_storage())
        if memory is None:
            return None
        with _torch.no_dispatch():
            empty = torch.empty(0, dtype=tensor.dtype, device=CPU)
            return empty.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())

    def run(self, op: Op) -> Any:
        """Run a dispatcher operator. Its results are dry tensors."""
        operands = op.tensors()
        if not all(isinstance(x, DryTensor) for x in operands):
            return self.run(op.mapped(self._as_dry))
        if is_view(op.func):
            return self._view(op)
        written = [] if _torch.makes_new_tensors(op.func) else op.written()
        device = op.kwargs.get("device") or next((x.device for x in operands if x.device != CPU), CPU)
        kernel: Any = op.func
        is_arbitrary = torch.Tag.nondeterministic_seeded in kernel.tags or is_uninitialized(kernel)
        known = (self.all_values or not is_arbitrary) and all(x.untyped_storage() in self._values for x in operands)
        try:
            shapes = self._shapes_of(op)
        except Exception as error:
            if known:
                return self._computed(op, device, written)
            shapes = self._with_known_indices(op, error)
        if known and all(map(self._keeps_values, tensors_in(shapes))):
            with contextlib.suppress(NotImplementedError):  # The CPU lacks this kernel.
                return self._computed(op, device, written)
        for tensor in written:
            self._values.pop(tensor.untyped_storage(), None)
        return self._wrapped(op, shapes, written, lambda x: self.like(x, device))

    def _as_dry(self, tensor: Tensor) -> Tensor:
        return tensor if isinstance(tensor, DryTensor) else self.copy(tensor, tensor.device)

    def _view(self, op: Op) -> Any:
        if _base_name(op.func) in ("resize_", "resize_as_", "set_"):
            raise NeedsData(f"{op.name} needs real memory")
        with _torch.no_dispatch():
            return map_operands(lambda x: x if x is op.args[0] else _torch.as_instance(DryTensor, x), op.run())

    def _shapes_of(self, op: Op) -> Any:
        key = op.func, _signature(op.args), *[(name, _signature(item)) for name, item in op.kwargs.items()]
        if key not in self._shapes:
            func = _SHAPES.get(_torch.kernel_name(op.func), op.func)
            self._shapes[key] = _run_on(_META, Op(func, op.args, op.kwargs), _meta_like)
        return self._shapes[key]

    def _with_known_indices(self, op: Op, error: Exception) -> Any:
        """`x[mask]` has a shape if the mask is known, whatever x holds."""
        if op.func is torch.ops.aten.index.Tensor:
            indices = [None if index is None else self.value(index) for index in op.args[1]]
            if len(tensors_in(indices)) == len(tensors_in(op.args[1])):
                return op.func(_meta_like(op.args[0]), indices)
        raise NeedsData(f"{op.func} needs real values") from error

    def _computed(self, op: Op, device: torch.device, written: list[Tensor]) -> Any:
        return self._wrapped(op, _run_on(CPU, op, self.value), written, lambda x: self.copy(x, device))  # type: ignore[arg-type]

    @staticmethod
    def _wrapped(op: Op, result: Any, written: list[Tensor], wrap: Callable[[Tensor], Tensor]) -> Any:
        if _torch.makes_new_tensors(op.func):
            return map_operands(wrap, result)
        if [x.shape for x in tensors_in(result)] != [x.shape for x in written]:
            raise NeedsData(f"{op.func} resizes its result")
        targets = iter(written)
        return map_operands(lambda _: next(targets), result)
