"""Micro-batches with the whole batch's answer.

Each runs as a split tensor of which only its own piece is present. So the model sees the whole batch's shapes, and
whatever would need another piece raises. What the model computes without meeting a split tensor, such as a mask, is
computed whole, and alike in every micro-batch.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._devices import CPU
from abreast._dispatch.transform import suspended
from abreast._explain.report import warn_once
from abreast._microbatches.cuts import Cut
from abreast._microbatches.one_piece import OnePiece
from abreast._microbatches.op_log import UNSEEN_STATE, OpLog
from abreast._microbatches.separate import joined
from abreast._ops.op import Op
from abreast._ops.operands import map_operands, tensors_in
from abreast._placement.run import routing
from abreast._placement.run.pipeline import Needs, Pipeline
from abreast._placement.run.placement import Placement, is_sealed
from abreast._placement.run.scopes import ending_with
from abreast._split.group import cut_up, put_together
from abreast._split.opaque import is_per_device
from abreast._split.partition import even
from abreast._split.tensor import Split, from_pieces
from abreast._split.transform import SplitTransform
from abreast._state import seeds
from abreast._state.contents import parts_of, refill
from abreast._state.snapshot import Snapshot
from abreast._state.tree import TreeMap, leaves

_ASKS_THE_SPLIT_CALL = routing.AUTOGRAD | {"arange", "data=", "grad="}
_REPEATED = (
    "forward runs once for each micro-batch, and abreast cannot put {} back in between, so the micro-batches may see "
    "other values than the whole batch would. Keep such state in an attribute of the model, or read it outside and "
    "pass the value in."
)


class ExactCall(Pipeline, SplitTransform):
    """The user's operations meet the split tensor's rules, and those rules' own operations are then placed."""

    group: OnePiece

    def __init__(self, placement: Placement, needs: Needs, count: int) -> None:
        SplitTransform.__init__(self, OnePiece(placement.devices, count, 0), sharded=True)
        Pipeline.__init__(self, placement, needs)
        self.waited = True  # Let rules read indices back. That may stall, but they could not go on otherwise.
        self._in_rule = False
        self._batch = even(0, count)
        self._state: dict[int, str] = {}  # By storage: what must not be written once for each micro-batch.
        self._from_batch = weakref.WeakSet[Any]()  # The storages of whole tensors that were computed from the batch.
        self._draws: list[tuple[seeds.Generators, Tensor | None]] = []
        self._drawn = 0
        self._op_log = OpLog()
        self._cut: Cut | None = None

    # The call

    def run_function(self, op: Op) -> Any:
        with _torch.no_modes():
            tensors = leaves((op.args, op.kwargs))
            first = next(tensor for tensor in tensors if tensor.ndim)
            count = self.group.size
            self._batch = even(len(first), count)
            # Integers stay whole until they enter a layer, so that the model may still look at masks and lengths.
            is_cut = first.is_floating_point() and first.layout == torch.strided
            self._cut = Cut(self, first, list(self._batch.rows.values())) if is_cut else None
            others = [tensor for tensor in tensors if tensor is not first or not is_cut]
            self._from_batch.update(x.untyped_storage() for x in others if _has_rows(x, len(first)))
            self._state = {_torch.storage_id(x): name for name, x in self._lasting_tensors(others)}
            self.start((op.args, op.kwargs))
        method = getattr(op.func, "__name__", "forward")
        snapshot = Snapshot([self.placement.model, op.args, op.kwargs], method, lambda x: isinstance(x, Split))
        results, changes = [], []
        is_done, missed = False, set[str]()
        with ending_with(lambda: None if is_done else snapshot.restore()):
            for slot in range(count):
                if slot:
                    snapshot.restore()
                    missed.update(snapshot.missed(logs=False))
                results.append(self._run_one(op, slot))
                changes.append({id(each): (each, _keys_and_items(each)) for each, _ in snapshot.changed()})
                contents = [content for _, content in changes[-1].values()]
                self._refuse_new_weights(contents)
                self._hold_back([results[-1], contents])
            with _torch.no_modes(), suspended():
                # What the model has stored, such as a state for its next call, is joined as its results are.
                keys = [key for key in changes[-1] if all(key in each for each in changes)]
                stored = [[each[key][1] for each in changes] for key in keys]
                result, *contents = joined(list(zip(results, *stored, strict=True)), self._join)
                for tensor in leaves(contents):
                    self.hand_out(tensor, tensor.device)  # The caller may ask for its gradient too.
                if self._cut is not None:
                    self._cut.finish(self._join)
            for key, content in zip(keys, contents, strict=True):
                refill(changes[-1][key][0], dict(zip(*content, strict=True)))
            is_done = True
        if missed:
            warn_once(_REPEATED.format(", ".join(sorted(missed))), category=RuntimeWarning)
        return result

    def _run_one(self, op: Op, slot: int) -> Any:
        group = self.group = OnePiece(self.placement.devices, self.group.size, slot)
        self._drawn = 0
        self._op_log.start()
        with _torch.no_modes():
            cut, pairs = self._cut, []
            if cut is not None:
                pairs.append(cut.take(slot, lambda piece: from_pieces(group, 0, self._batch, [piece])))
                if name := self._state.get(_torch.storage_id(cut.tensor)):
                    self._state[_torch.storage_id(pairs[0][1])] = name
            inward = TreeMap(lambda x: cut.given[-1] if cut is not None and x is cut.tensor else x)
            args, kwargs = inward((op.args, op.kwargs))
        with self.argument_copies.block(pairs, self.announce), self.microbatch([piece for _, piece in pairs]):
            result = op.func(*args, **kwargs)
        if group.refusal is not None:  # The model caught it, and took a path that the whole batch would not have.
            raise RuntimeError(group.refusal)
        if not self._op_log.is_complete():
            group.refuse("A micro-batch ran fewer operations than the first", UNSEEN_STATE)
        with _torch.no_modes():
            return inward.write_back(lambda x: x)(result)

    def _join(self, column: Sequence[Any]) -> Any:
        first = column[0]
        if isinstance(first, Split):
            assert first.axis is not None
            layout: dict[str, Any] = {"axis": first.axis, "partition": first.partition}
            return self.put_together(
                [x.pieces[0] for x in column], partial(put_together, **layout), partial(cut_up, **layout)
            )
        if isinstance(first, Tensor) and all(x.grad_fn is not None for x in column):  # Each has a part of its gradient.
            count = len(column)
            return self.put_together(
                column, sum, lambda grad: [*[torch.zeros_like(grad)] * (count - 1), grad], column[-1].clone()
            )
        return column[-1]  # It was computed whole.

    def _refuse_new_weights(self, contents: list[list[Any]]) -> None:
        layers = [x for _, items in contents for x in items if isinstance(x, nn.Module)]
        weights = [*(p for x in layers if x not in self.placement.modules for p in x.parameters()), *leaves(contents)]
        if any(isinstance(x, nn.Parameter) and not self.is_parameter(x) for x in weights):
            self.group.refuse("The model makes new parameters in each micro-batch", "Let it make them beforehand")

    def _hold_back(self, outcome: Any) -> None:
        with _torch.no_modes():
            splits = [tensor for tensor in leaves(outcome) if isinstance(tensor, Split)]
            for x, piece in zip(splits, self.held_back([x.pieces[0] for x in splits]), strict=True):
                x.pieces = [piece]

    def _lasting_tensors(self, arguments: Sequence[Tensor]) -> Iterator[tuple[str, Tensor]]:
        yield from (("an argument", tensor) for tensor in arguments)
        for prefix, module in self.placement.model.named_modules():
            for name, value in vars(module).items():
                if isinstance(value, Tensor) and not isinstance(value, Split):
                    yield repr(f"{prefix}.{name}".lstrip(".")), value
        yield from ((repr(name), tensor) for name, tensor in self.placement.tensors.items())

    # Operations

    @contextmanager
    def listening(self) -> Iterator[None]:
        with _torch.no_modes(), super().listening():  # A second mode would take this call's copies for the user's.
            yield

    @contextmanager
    def _rule(self, name: str) -> Iterator[None]:
        outer, self._in_rule, group = self._in_rule, True, self.group
        operation = group.operation
        group.operation = operation if outer else name.strip("_")
        try:
            with self.listening():
                yield
        finally:
            self._in_rule, group.operation = outer, operation

    def shelled(self, kind: Any, op: Op) -> Any:
        if op.name == "retain_grad":
            self.group.refuse("retain_grad would keep one micro-batch's gradient", "Use register_hook")
        is_users = not self._in_rule
        cut = self._cut
        with self._rule(op.name):
            if cut is not None and op.args and cut.is_given(op.args[0]):
                result = cut.run(op, op.args[0].pieces[0], kind.dispatch_op)
            else:
                result = kind.dispatch_op(op)
        if is_users and isinstance(result, Split) and not self._op_log.agrees(op):
            self.group.refuse(f"{op.name} is not what the first micro-batch ran at this point", UNSEEN_STATE)
        return result

    def plain(self, op: Op) -> Any:
        if op.name in routing.DESCRIPTIONS or (op.args and isinstance(op.args[0], Tensor) and op.args[0].is_meta):
            return op.run()
        for tensor in op.written():
            if (name := self._state.get(_torch.storage_id(tensor))) and op.name != "requires_grad_":
                if name.endswith(("num_batches_tracked'", "running_mean'")):
                    self.group.before_mixing(f"The BatchNorm with {name}, as batch_norm in training mode,")
                self._refuse_repeat(f"{op.name} changes {name} in place")
        if self._in_rule:
            return Pipeline.plain(self, op)
        if op.name != "requires_grad_" and not all(map(self._op_log.is_first_to_write, op.written())):
            self._refuse_repeat(f"{op.name} changes a tensor that outlasts the call in place")
        if op.name == "backward" and not any(isinstance(x, Split) for x in op.tensors()):
            self._refuse_repeat("backward adds to the gradients")
        if op.name in _ASKS_THE_SPLIT_CALL:
            with self._rule(op.name):
                return SplitTransform.plain(self, op)
        if op.name == "register_hook":
            self._refuse_repeat("A hook would see a part of the gradient of a tensor that has no rows")
        operands = op.tensors()
        if any(isinstance(x, Split) for x in operands):  # Torch looks for overrides among only some arguments.
            with self._rule(op.name):
                return op.run()
        rows = [x for x in operands if x.layout == torch.strided and x.untyped_storage() in self._from_batch]
        if (
            rows
            and not op.written()
            and any(map(self.is_parameter, operands))
            and (split := self._split(rows[0])) is not None
        ):
            return self.shelled(
                Split, Op(op.func, *map_operands(lambda x: split if x is rows[0] else x, (op.args, op.kwargs)))
            )
        with self._same_draws(op):
            result = Pipeline.plain(self, op)
        if rows:
            self._from_batch.update(x.untyped_storage() for x in tensors_in(result) if x.layout == torch.strided)
        for tensor in op.written():
            self.aranges.pop(_torch.storage_id(tensor), None)
        return result

    def _refuse_repeat(self, effect: str) -> NoReturn:
        self.group.refuse(f"{effect}, once for each micro-batch", "Do that outside the call")

    def _split(self, tensor: Tensor) -> Split | None:
        """This micro-batch's rows of a whole tensor that is about to enter a layer."""
        total = self._batch.total
        axes = [axis for axis, size in enumerate(tensor.shape) if size == total]
        if axes:  # The batch axis was outermost in memory when it arrived.
            axis, partition = max(axes, key=tensor.stride), self._batch
        elif _has_rows(tensor, total, multiple=True):
            axis, partition = 0, self._batch.stretched(len(tensor) // total)
        else:
            return None
        with self._rule("split"):
            return from_pieces(self.group, axis, partition, self.group.scatter(tensor, axis, partition))

    @contextmanager
    def _same_draws(self, op: Op) -> Iterator[None]:
        """A draw that is not split, such as noise on a weight, is made once for the batch."""
        if not op.is_random():
            yield
            return
        own = op.kwargs.get("generator")
        self._drawn += 1
        if self._drawn > len(self._draws):
            self._draws.append((seeds.generators_of({CPU, *self.ranks}), own and own.get_state()))
            yield
            return
        states, own_state = self._draws[self._drawn - 1]
        if own is not None:
            own.set_state(own_state)
        with seeds.drawing_from(states):
            yield

    def replica(self, tensor: Tensor, device: torch.device) -> Tensor:
        return tensor  # It follows the piece that it meets.

    def cast(self, replica: Tensor, dtype: torch.dtype) -> Tensor:
        return replica  # It is the leaf itself, whose cast autocast keeps.

    # Code that is not a single operation

    def opaque(self, op: Op, owner: Any) -> Any:
        is_users = isinstance(owner, type) and not owner.__module__.startswith(("torch.", "abreast."))
        tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in op.tensors())
        if is_users and tracked and not self._in_rule and not is_per_device(owner):
            self.group.refuse(
                f"The backward of {owner.__name__} would see a part of the gradient in each micro-batch",
                "Mark it with abreast.per_device if that backward is linear in the gradient",
            )
        return super().opaque(op, owner)

    def on_pieces(self, op: Op) -> Any:
        outer, self._in_rule = self._in_rule, True
        try:
            with _torch.no_modes():
                return Pipeline.opaque(self, op, None)
        finally:
            self._in_rule = outer

    def nested(self, op: Op) -> Any:
        if any(isinstance(tensor, Split) for tensor in leaves((op.args, op.kwargs))):
            self.group.before_mixing("A wrapper inside ModelParallel")
        return Pipeline.nested(self, op)

    def module(self, module: nn.Module, op: Op) -> Any:
        return (
            op.run()
            if is_sealed(module) and any(isinstance(x, Split) for x in op.tensors())
            else super().module(module, op)
        )

    def successor(self) -> Callable[[], ExactCall]:
        placement, count = self.placement, self.group.size
        names = "group", "stage", "_in_rule", "_batch", "_from_batch", "_draws", "_drawn"
        state, aranges = {name: getattr(self, name) for name in names}, dict(self.aranges)

        def make() -> ExactCall:
            call = ExactCall(placement, {}, count)
            vars(call).update(state, aranges=dict(aranges))
            return call

        return make


def _keys_and_items(value: Any) -> list[list[Any]]:
    """Lists are joined by position, so the keys may differ between micro-batches, as those of a cache do."""
    parts = parts_of(value) or {}
    return [list(parts), list(parts.values())]


def _has_rows(tensor: Tensor, rows: int, multiple: bool = False) -> bool:
    if tensor.layout != torch.strided or not tensor.ndim or not len(tensor):
        return False
    return len(tensor) % rows == 0 if multiple else len(tensor) == rows
