"""A DataParallel call: what happens to operations that have no split argument."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_buffer_registration_hook

from abreast._core import families, private
from abreast._core.op import Op
from abreast._core.report import warn_once
from abreast._core.rules import Rules
from abreast._core.tree import leaves
from abreast._split.backward import is_built_in, returning_plain, watched
from abreast._split.fallback import fallback
from abreast._split.group import Group
from abreast._split.mirrors import Mirror, moved, plain_buffer
from abreast._split.partition import Partition
from abreast._split.rules.autograd import differentiating
from abreast._split.rules.conversions import convert
from abreast._split.rules.layers import CONVOLUTIONS
from abreast._split.rules.recurrent import CELLS, RECURRENT, packed_partition
from abreast._split.scope import Scope, current_scope
from abreast._split.shards import follow
from abreast._split.tensor import Memory, Split, scattered

_plain = Rules()


class SplitCall(Scope):
    """`batch` is the batch's size, if known, and `dim` its axis."""

    #: False where split tensors would not do. Everything then runs whole, on the home device.
    splits = True

    def __init__(self, group: Group, batch: int | None = None, dim: int = 0, sharded: bool = False) -> None:
        super().__init__()
        self.group, self.batch, self.dim, self.sharded = group, batch, dim, sharded

    @contextmanager
    def running(self) -> Iterator[None]:
        """`active`, and nothing is kept afterwards."""
        _install()
        self.shards, self.gathers_buffers = self.group.devices if self.sharded else (), True
        try:
            with self.active():
                yield
            self.copies.update_saved()
        finally:
            for memory in (memory for memories in self.arguments.values() for memory in memories):
                if not isinstance(memory, Mirror):
                    memory.source = memory.copy = None
            self.arguments.clear()
            self.mirrors.clear()
            self.copies.clear()
        for message, where in self.refused:
            caught = "The model caught an error from abreast, so it may have taken another path than on one device"
            warn_once(f"{caught}: {message}", where, UserWarning)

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
        return rows > 1 and self.splits

    def plain(self, op: Op) -> Any:
        rule = _plain.get(op.func)
        if rule is not None and (result := rule(op)) is not NotImplemented:
            return result
        written = op.written()
        result = follow(op, written, self.group.devices, self.replica) if self.sharded else op.run()
        for tensor in written:
            self.wrote(tensor, rebound=op.name == "data=")
        return result

    def opaque(self, op: Op, owner: Any) -> Any:
        if self.group.is_local:
            op = watched(op, owner, self)
        if self.shards and not is_built_in(owner) and len({x.device for x in op.tensors()} & {*self.shards}) > 1:
            return super().opaque(Op(self._at_home, (op,), {}), owner)
        return super().opaque(op, owner)

    def _at_home(self, op: Op) -> Any:
        """Run opaque code on sharded parameters, and carry over what it writes to their copies."""
        away = {id(x): x for x in op.tensors() if x.device in self.shards and x.device != self.group.home}
        copies = {key: moved(x, self.group.home) for key, x in away.items()}
        mirrors = [Mirror(away[key], copy) for key, copy in copies.items()]
        with self.noting_writes() as writes:
            result = op.run(lambda x: copies.get(id(x), x))
        for mirror, copy in zip(mirrors, copies.values(), strict=True):
            if mirror.catch_up(written=private.storage_id(copy) in writes):
                self.wrote(mirror.source)  # type: ignore[arg-type]
        return result

    def nested(self, op: Op) -> Any:
        if any(isinstance(tensor, Split) for tensor in leaves((op.args, op.kwargs))):
            return fallback(op, name="a wrapper inside DataParallel", opaque=True)
        return super().nested(op)

    def maker(self) -> Callable[[], SplitCall]:
        """Makes calls with this one's settings, and does not keep this one alive."""
        return partial(SplitCall, self.group, self.batch, self.dim, self.sharded)

    def recomputing(self) -> Callable[[], AbstractContextManager[Any]]:
        anew, waited, splits, aranges = self.maker(), self.waited, self.splits, dict(self.aranges)

        def again() -> AbstractContextManager[None]:
            call = anew()
            call.waited, call.splits, call.aranges = waited, splits, dict(aranges)
            return call.running()

        return again


@cache
def _install() -> None:
    register_module_buffer_registration_hook(plain_buffer)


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


@_plain.family("Tensor.to Tensor.cpu Tensor.cuda Tensor.xpu Tensor.type_as")
def _move(op: Op) -> Any:
    x, result, scope = op.args[0], convert(op), current_scope()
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
        return _set_on_its_shard(op)
    with differentiating(op.name == "grad" or bool(op.kwargs.get("inputs"))):
        return op.run()


def _set_on_its_shard(op: Op) -> Any:
    """A sharded parameter that is given `.data` or `.grad` stays with its gradient and its optimizer state."""
    (x, value), scope = op.args, current_scope()
    if not isinstance(x, torch.nn.Parameter) or value is None or not {x.device, value.device} <= set(scope.shards):
        return NotImplemented
    op.func(x, copy := moved(value, x.device))
    if op.name == "data=":
        scope.wrote(x, rebound=True)
        if copy is not value:
            Mirror(value, x).watch(scope)
    return None


@_plain.family("Tensor.register_hook")
def _hook(op: Op) -> Any:
    return op.replace(1, "hook", returning_plain(op.arg(1, "hook"))).run()


@_plain.family("Tensor.requires_grad_ Tensor.requires_grad= Tensor.grad Tensor.is_leaf")
def _ask_the_caller(op: Op) -> Any:
    """An argument that was moved has the flag and the gradient of the caller's tensor."""
    x, scope = op.args[0], current_scope()
    mirror = scope.mirrors.get(private.storage_id(x))
    if mirror is None or mirror.copy is not x or isinstance(mirror.source, Split) or not mirror.source.is_leaf:
        return op.run()
    if x.is_leaf and op.name.startswith("requires_grad"):
        result = op.run()
        mirror.track()
        return result
    result = op.replace(0, "input", mirror.source).run()
    if result is not mirror.source and isinstance(result, Tensor):
        Mirror(result, copy := moved(result, x.device)).watch(scope)
        return copy
    return x if result is mirror.source else result


@_plain.family("VF._pack_padded_sequence")
def _pack(op: Op) -> Any:
    return op.replace(1, "lengths", op.args[1].cpu()).run()
