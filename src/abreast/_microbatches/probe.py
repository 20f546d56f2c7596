"""Splits the batch of a step that is being measured, so that the planner learns what pieces of it would do."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from abreast._dispatch.shell import Shell, flatten
from abreast._dispatch.stack import SPLIT
from abreast._ops.op import Op
from abreast._ops.operands import tensors_in
from abreast._placement.measure.dry_tensor import DryTensor
from abreast._placement.measure.tracer import Tracer
from abreast._placement.run.call_io import CallIO
from abreast._split.arguments import Arguments
from abreast._split.backward import opaque_on_splits
from abreast._split.functions import way_to_run
from abreast._split.group import Group, cut_up, put_together
from abreast._split.opaque import run_marked
from abreast._split.partition import Partition
from abreast._split.rules import plain
from abreast._split.tensor import Split, is_scattered, scattered
from abreast._split.transform import SplitTransform


class _TwoSlots(Group):
    """Both are on the device that is measured. It tells the tracer of all that passes between them."""

    kind = Split  # A dry tensor is no subclass of the user's.
    is_placed = True

    def __init__(self, tracer: Tracer) -> None:
        super().__init__([tracer.device] * 2)
        self.tracer, self.log = tracer, tracer.recorder.log
        #: The user's operation that is running.
        self.operation = ""

    def draws(self, slot: int, *, maybe_unused: bool = False) -> AbstractContextManager[None]:
        return nullcontext()

    def before_mixing(self, name: str = "") -> None:
        self.tracer.meet(self.operation)

    def scatter(self, tensor: Tensor, axis: int, partition: Partition, transform: Any) -> list[Tensor]:
        if not self.log.rows and len(partition.slots) > 1:
            self.log.rows, self.log.first_rows = partition.total, partition.rows[0]
        pieces = []
        for slot, part in zip(self.slots(partition), cut_up(tensor, axis, partition), strict=True):
            with self.log.sending(slot, part.nbytes):
                pieces.append(part.clone())
        return pieces

    def gather(self, pieces: Sequence[Tensor], axis: int, partition: Partition, device: torch.device) -> Tensor:
        self.before_mixing()
        with self.log.sending(None, sum(piece.nbytes for piece in pieces)):
            return put_together(pieces, axis, partition).to(device)

    def stacked(self, partials: Sequence[Tensor]) -> Tensor:
        self.before_mixing()
        with self.log.sending(None, sum(each.nbytes for each in partials)):
            return torch.stack(list(partials))


class _Probe(SplitTransform):
    group: _TwoSlots

    def maker(self) -> Callable[[], SplitTransform]:
        return partial(_Probe, self.group, self.batch)

    @contextmanager
    def _running(self, name: str, op: Op) -> Iterator[Op]:
        """Yields `op` on the tracer's stand-ins, since a rule would copy a tensor that the model keeps elsewhere."""
        group, tensors = self.group, op.tensors()
        outer = group.operation, group.log.is_alone
        if not group.operation:
            group.operation = name.strip("_")
            group.log.is_alone = any(isinstance(x, Split) for x in tensors) and not any(map(is_scattered, tensors))
            op = op.mapped(lambda x: x if isinstance(x, Shell) else group.tracer.stand_in(x))
        try:
            yield op
        finally:
            group.operation, group.log.is_alone = outer

    def shelled(self, op: Op) -> Any:
        with self._running(op.name, op) as op:
            return self.run_rule(op)

    def plain(self, op: Op) -> Any:
        with self._running(op.name, op) as op:
            x, entry = op.args[0] if op.args else None, plain.rules.get(op.func)
            # The rule takes a dry tensor for a subclass, which it would leave whole.
            if isinstance(x, DryTensor) and x.ndim > 1 and entry is not None and entry.rule is plain._split_at_a_layer:
                axis = plain._batch_axis(op, x)
                if axis is not None and self.accepts(x.shape[axis]) and not op.written() and op.lengths() is None:
                    rows = self.partition(self.group, x.shape[axis])
                    return self.run_rule(op.replace(input=scattered(self, self.group, x, axis, rows)))
            return super().plain(op)

    def opaque(self, op: Op, owner: Any) -> Any:
        with self._running(getattr(owner, "__name__", "script"), op) as op:
            if not any(map(is_scattered, op.tensors())) or not way_to_run(op, owner):
                return super().opaque(op, owner)
            # The tracer gives each node to one slot, so a node for each piece stands in for the one over all pieces.
            self.group.before_mixing()
            refused = len(self.refused)
            try:
                result = run_marked(self.handed_down(op, owner), owner.__name__, None, is_function=True)
                _keep_gradients(flatten(op.args)[0], flatten(tensors_in(result))[0])
                return result
            except Exception:  # It needs the whole batch's shapes, or has a result with no rows.
                del self.refused[refused:]
                return opaque_on_splits(op, owner)
            finally:
                self.group.tracer.meet()  # With no name, as it is the same meeting point.


def _keep_gradients(inputs: Sequence[Any], results: Sequence[Tensor]) -> None:
    """One node over all pieces holds all their gradients until it ends. So keep them until backward has gone on."""
    kept: list[Any] = []
    for y in results:
        if y.grad_fn is not None:
            y.register_hook(kept.append)
    for x in inputs:
        if isinstance(x, Tensor) and x.grad_fn is not None:
            x.grad_fn.register_hook(lambda *_: kept.clear())


class _Arguments(Arguments):
    def _place(self, tensor: Tensor, transform: SplitTransform) -> Tensor:
        axis = self.axis(tensor)
        if isinstance(tensor, DryTensor) and axis is not None and 1 < tensor.shape[axis] == transform.batch:
            return transform.argument(tensor, axis)
        return super()._place(tensor, transform)


def run_split(tracer: Tracer, op: Op, io: CallIO) -> Any:
    """Run `op`, the measured call, on two pieces of its batch, and gather its results for the caller."""
    group, arguments = _TwoSlots(tracer), _Arguments(op.func, op.args, op.kwargs, 0, {})
    probe = _Probe(group, arguments.batch)
    args, kwargs = arguments.placed(probe)
    tracer.arguments_sent([tensor for _, tensor in arguments.splits()])
    with probe.running():
        result = op.func(*args, **kwargs)

    def gathered(x: Tensor) -> Tensor:
        if isinstance(x, Shell) and x.level > SPLIT:  # An Ensemble's.
            return x.with_parts(list(map(gathered, x.parts())))
        if not isinstance(x, Split) or x.axis is None:
            return x.pieces[0] if isinstance(x, Split) else x
        with tracer.for_the_caller():
            return x.full_tensor()

    return io.map_outputs(result, gathered)
