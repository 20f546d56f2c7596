"""A DataParallel call: what happens to operations that have no split argument."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from abreast._core import families, private
from abreast._core.op import Op
from abreast._core.rules import Rules
from abreast._core.tree import leaves
from abreast._split.fallback import fallback
from abreast._split.group import Group
from abreast._split.partition import Partition
from abreast._split.rules.autograd import differentiating
from abreast._split.rules.layers import CONVOLUTIONS
from abreast._split.rules.recurrent import CELLS, RECURRENT, packed_partition
from abreast._split.scope import Scope, current_scope
from abreast._split.tensor import Memory, Split, scattered

_plain = Rules()


class SplitCall(Scope):
    """`batch` is the batch's size, if known, and `dim` its axis."""

    def __init__(self, group: Group, batch: int | None = None, dim: int = 0, sharded: bool = False) -> None:
        super().__init__()
        self.group, self.batch, self.dim, self.sharded = group, batch, dim, sharded

    @contextmanager
    def running(self) -> Iterator[None]:
        """`active`, and nothing is kept afterwards."""
        try:
            with self.active():
                yield
            self.copies.update_saved()
        finally:
            for memories in self.arguments.values():
                for memory in memories:
                    memory.source = None
                    del memory.copy
            self.arguments.clear()
            self.copies.clear()

    def argument(self, tensor: Tensor, axis: int) -> Split:
        """The caller's tensor, split. For the length of the call, a write to either reaches the other."""
        x = scattered(self.group, tensor, axis, self.partition(self.group, tensor.shape[axis]))
        x.memory = Memory.mirroring(tensor, x.with_parts(x.pieces))
        self.arguments.setdefault(private.storage_id(tensor), []).append(x.memory)
        if type(tensor) not in (Tensor, torch.nn.Parameter):
            vars(x).update({name: value for name, value in vars(tensor).items() if not hasattr(x, name)})
        return x

    def accepts(self, rows: int) -> bool:
        """Whether to split an axis of `rows` of a batch that the model made itself."""
        return rows > 1

    def plain(self, op: Op) -> Any:
        rule = _plain.get(op.func)
        if rule is not None and (result := rule(op)) is not NotImplemented:
            return result
        written = op.written()
        result = self._follow(op, written) if self.sharded else op.run()
        for tensor in written:
            self.wrote(tensor, rebound=op.name == "data=")
        return result

    def _follow(self, op: Op, written: list[Tensor]) -> Any:
        """Sharded parameters are on different devices. Where two meet, the home device does the work."""
        devices = {tensor.device for tensor in op.tensors()}.intersection(self.group.devices)
        if len(devices) < 2 or op.name in _CROSS_DEVICES or op.name.startswith(("_foreach", "_fused")):
            return op.run()
        target = written[0].device if written else self.group.home
        return op.run(lambda tensor: self.replica(tensor, target) if tensor.device in devices else tensor)

    def opaque(self, op: Op, owner: Any) -> Any:
        return super().opaque(Op(self._follow, (op, []), {}) if self.sharded else op, owner)

    def nested(self, op: Op) -> Any:
        if any(isinstance(tensor, Split) for tensor in leaves((op.args, op.kwargs))):
            return fallback(op, name="a wrapper inside DataParallel", opaque=True)
        return super().nested(op)

    def maker(self) -> Callable[[], SplitCall]:
        """Makes calls with this one's settings, and does not keep this one alive."""
        return partial(SplitCall, self.group, self.batch, self.dim, self.sharded)

    def recomputing(self) -> Callable[[], AbstractContextManager[Any]]:
        anew, waited, aranges = self.maker(), self.waited, dict(self.aranges)

        def again() -> AbstractContextManager[None]:
            call = anew()
            call.waited, call.aranges = waited, dict(aranges)
            return call.running()

        return again


_CROSS_DEVICES = ("to", "copy_", "data=", "grad=", "backward", "grad", "type_as", "_has_compatible_shallow_copy_type")


@_plain.family(f"{CONVOLUTIONS} {RECURRENT} {CELLS} F.linear F.embedding")
def _split_at_a_layer(op: Op) -> Any:
    """A batch that the model made itself, such as noise, is split as it enters a layer."""
    call, x = current_scope(), op.args[0] if op.args else None
    if not isinstance(call, SplitCall) or type(x) is not Tensor or x.ndim < 2 or x.device not in call.group.devices:
        return NotImplemented
    partition: Partition | None = None
    if op.name.startswith("conv"):
        axis = 0 if x.ndim == op.arg(1, "weight").ndim else None
    elif op.name.endswith("_cell"):
        axis = 0
    elif op.name in ("linear", "embedding"):
        batch_axes = range(x.ndim - (op.name == "linear"))
        axes = [axis for axis in (call.dim, 0) if axis in batch_axes and call.batch in (None, x.shape[axis])]
        axis = axes[0] if axes else None
    elif isinstance(op.args[3], bool):
        axis = 0 if op.args[8] else 1
    else:
        axis, partition = 0, packed_partition(op, call.group, op.args[1])
    if axis is None or not call.accepts(x.shape[axis]) or op.written():
        return NotImplemented
    x = scattered(call.group, x, axis, partition or call.partition(call.group, x.shape[axis]))
    return Split.dispatch_op(op.replace(0, "input", x))


@_plain.family("torch.arange")
def _arange(op: Op) -> Any:
    result = op.run()
    counts_from_zero = len(op.args) == 1 or (list(op.args[:1]) == [0] and op.arg(2, "step", 1) == 1)
    if (
        counts_from_zero
        and not op.kwargs.keys() & {"start", "step", "out"}
        and (len(op.args) > 1 or "end" not in op.kwargs)
    ):
        current_scope().aranges[private.storage_id(result)] = result
    for tensor in op.written():
        current_scope().wrote(tensor)
    return result


@_plain.family("Tensor.to Tensor.cpu Tensor.cuda")
def _move(op: Op) -> Any:
    x, result, scope = op.args[0], op.run(), current_scope()
    if (x.device.type == "cpu") != (result.device.type == "cpu") and not op.kwargs.get("non_blocking"):
        scope.waited = True
    if x.device != result.device and x.dtype == result.dtype == torch.int64 and x.ndim == 1 and scope.is_arange(x):
        scope.aranges[private.storage_id(result)] = result
    return result


@_plain.family(families.TO_PYTHON)
def _wait(op: Op) -> Any:
    current_scope().waited |= op.args[0].device.type != "cpu"
    return NotImplemented


@_plain.family("Tensor.backward autograd.backward autograd.grad Tensor.data= Tensor.grad=")
def _look_again(op: Op) -> Any:
    """Torch looks for overrides among only some of the arguments of these."""
    if any(isinstance(tensor, Split) for tensor in op.tensors()):
        return Split.dispatch_op(op)
    if op.name.endswith("="):
        return NotImplemented
    with differentiating(op.name == "grad" or bool(op.kwargs.get("inputs"))):
        return op.run()


@_plain.family("VF._pack_padded_sequence")
def _pack(op: Op) -> Any:
    return op.replace(1, "lengths", op.args[1].cpu()).run()
