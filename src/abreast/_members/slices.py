"""Each member's own plain tensors, for a call that runs member by member."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._autograd.copies import recording
from abreast._dispatch.shell import Shell, memory_id, version_of
from abreast._members.objects import MemberMap, Merger, PerMember
from abreast._stacked import absence
from abreast._stacked.overlaps import overlap
from abreast._stacked.rows import gradients_of, stack_kept, standing_for, unbind, unbind_parameter
from abreast._stacked.shared import is_ordinary
from abreast._stacked.tensor import Stacked, cannot_resize, marks_of
from abreast._state.objects import ObjectMap
from abreast._state.variables import Missing
from abreast._torch.versions import versions

_form = attrgetter("shape", "dtype", "requires_grad")


class _Rows:
    """The rows of one stacked tensor, and what each was like when it was handed out."""

    def __init__(self, tensor: Stacked, rows: list[Tensor], *, copied: bool, is_state: bool) -> None:
        self.tensor, self.rows, self.copied, self.is_state = tensor, rows, copied, is_state
        self.versions = _versions(rows)
        is_parameter = _is_parameter(tensor)
        self.histories = [] if is_parameter else [row.grad_fn for row in rows]
        # Assigning to the `.data` of an argument's row, as to that of `stack[i]`, does not reach the stack.
        self.memories = (
            [row.data for row in rows] if copied and not is_state and not _torch.in_func_transform() else rows
        )
        self.forms = _forms(rows, alike=True) if is_parameter else []
        has_gradient = is_parameter and tensor.stack.is_leaf and tensor.stack.grad is not None
        self.grads = [row.grad for row in rows] if has_gradient else [None] * len(rows)


def _versions(rows: list[Tensor]) -> list[int]:
    return list(map(version_of, rows)) if isinstance(rows[0], Shell) else versions(rows)


def _forms(rows: list[Tensor], *, alike: bool = False) -> list[Any]:
    """All that a member can change in its row of a parameter, other than its values and its gradient."""
    forms = [_form(rows[0])] * len(rows) if alike else map(_form, rows)
    return [*forms, *map(Tensor.data_ptr, rows), any(map(vars, rows[:1] if alike else rows))]


class Slices:
    """Hands out the rows of stacked tensors, and carries what members did to them back to the stacks.

    A row shares its stack's memory, as `stack[i]` does. But a row of a buffer is a copy if it can be, since an
    operator may resize it, and would then write over its neighbours.

    With `leaves`, parameters are cut off from the graph, and are real `nn.Parameter`s.
    """

    def __init__(self, count: int, *, leaves: bool = False) -> None:
        self.count, self.leaves = count, leaves
        #: The ids of the stacks that members have changed. Known after `write_back`.
        self.written: set[int] = set()
        #: The ids of those that they certainly have not changed, where that is known.
        self.unwritten: set[int] = set()
        self._rows: dict[tuple[int, bool], _Rows] = {}
        self._sharers: dict[int, dict[int, Tensor]] = {}
        # From the id of what a member was handed to that, and what it stands for.
        self._origins: dict[int, tuple[Tensor, Tensor]] = {}

    def expect(self, stacks: Iterable[Tensor]) -> None:
        """Note the stacks whose rows will be asked for, so that those which share memory go on doing so."""
        for stack in stacks:
            self._sharers.setdefault(memory_id(stack), {})[id(stack)] = stack

    def picker(self, index: int, known: Iterable[tuple[Any, Any]] = (), *, is_state: bool = False) -> ObjectMap:
        """Maps a value for all members to member `index`'s. If it `is_state` of a module, it is copied whole."""
        return MemberMap(index, partial(self._row, index, is_state), known, copying=is_state)

    def state_rows(self, tensor: Stacked) -> list[Tensor]:
        """What the pickers give for a module's parameter or buffer."""
        return self._rows_of(tensor, True)

    def argument_rows(self, tensor: Stacked) -> list[Tensor]:
        """What they give for an argument."""
        known = self._rows.get((id(tensor.stack), False))  # Each turn asks again.
        return known.rows if known and known.tensor is tensor else self._rows_of(tensor, False)

    def _row(self, index: int, is_state: bool, value: Any) -> Any:
        return self._rows_of(value, is_state)[index] if type(value) is Stacked else value

    def stand_for(self, copy: Tensor, shared: Tensor) -> None:
        """Note that `copy` is one member's own copy of a shared argument."""
        self._origins[id(copy)] = copy, shared

    def restorer(self, known: Iterable[tuple[Any, Any]] = (), *, copies: bool = False) -> ObjectMap:
        """Maps the rows that were handed out back to their stacked tensors, and with `copies` those too."""

        def restore(value: Any) -> Any:
            origin = self._origins.get(id(value), (None, value))[1]
            if copies or type(origin) is not Stacked:
                return origin if copies else value
            # An argument's row that retains its gradient has one that the caller's tensor lacks.
            given = self._rows.get((id(origin.stack), False))
            return value if given and not given.is_state and value is not origin and value.retains_grad else origin

        return ObjectMap(restore, known)

    def stacked(self, tensors: list[Tensor]) -> Tensor:
        """`torch.stack` for what members keep in an attribute. A view of a buffer or a weight stays one."""
        first = tensors[0]
        for given in () if first.requires_grad else self._rows.values():
            stack, rows = given.tensor.stack, given.rows
            is_view = given.is_state and not isinstance(stack, Shell) and memory_id(rows[0]) == memory_id(first)
            if is_view and stack.is_contiguous():
                places = {_place(x, row) for x, row in zip(tensors, rows, strict=True)}
                if len(places) == 1 and (place := places.pop()) is not None and 0 <= place[1] < rows[0].numel():
                    strides, offset = (stack.stride(0), *place[0]), stack.storage_offset() + place[1]
                    return stack.detach().as_strided((len(stack), *first.shape), strides, offset)
        return stack_kept(tensors)

    def _rows_of(self, tensor: Stacked, is_state: bool) -> list[Tensor]:
        stack, is_parameter = tensor.stack, _is_parameter(tensor)
        if (key := (id(stack), is_parameter)) not in self._rows:
            others = [x for x in self._sharers.get(memory_id(stack), {}).values() if x is not stack]
            aliased = any(overlap(stack, other) for other in others)
            is_shell = isinstance(stack, Shell)  # `unbind` would gather it.
            copied = not is_parameter and (not _torch.is_eager() or ((is_state or is_shell) and not aliased))
            with recording():
                if is_parameter:
                    rows = self._parameters(stack)
                elif copied:
                    rows = [row.clone() for row in stack.unbind()]
                elif aliased and (stack.grad_fn or is_shell):  # Only true views carry a write's history to each other.
                    rows = [stack[index] for index in range(len(stack))]
                else:
                    rows = unbind(stack)
            if not is_parameter and stack.retains_grad and stack.grad is not None:
                for row, grad in zip(rows, stack.grad, strict=True):
                    row.grad = grad
            for row in rows if (marks := marks_of(tensor)) else ():
                vars(row).update(marks)
            self._rows[key] = _Rows(tensor, rows, copied=copied, is_state=is_state)
            self._origins.update({id(row): (row, tensor) for row in rows})
        return self._rows[key].rows

    def _parameters(self, stack: Tensor) -> list[Tensor]:
        rows: list[Tensor]
        if self.leaves:
            rows = [nn.Parameter(row.data, stack.requires_grad) for row in stack.unbind()]
        else:
            rows = unbind_parameter(stack)
        if stack.is_leaf and stack.grad is not None:
            present = absence.present(stack, stack.grad)
            for row, grad, has in zip(
                rows, stack.grad, [True] * len(rows) if present is None else present, strict=True
            ):
                row.grad = grad if has else None
        return rows

    def replace(self, parameter: Stacked, index: int, new: Tensor) -> None:
        """Member `index` has put `new` in the place of its row of `parameter`."""
        self._rows[id(parameter.stack), _is_parameter(parameter)].rows[index] = new
        self._origins[id(new)] = new, parameter

    def write_back(self) -> None:
        for (key, is_parameter), given in self._rows.items():
            if (_write_parameter if is_parameter else _write_rows)(given):
                self.written.add(key)


def _place(view: Tensor, row: Tensor) -> tuple[tuple[int, ...], int] | None:
    """The strides and the offset of `view` within `row`; None if it is not in there."""
    if memory_id(view) != memory_id(row) or view.dtype != row.dtype or not row.is_contiguous():
        return None
    return view.stride(), int(view.storage_offset() - row.storage_offset())


def _is_parameter(tensor: Stacked) -> bool:
    """Under `torch.func`, which refuses `unbind` and lets nothing be written, a parameter is like any tensor."""
    return not _torch.in_func_transform() and isinstance(tensor, nn.Parameter)


def _write_rows(given: _Rows) -> bool:
    """Says whether any member has changed its row."""
    tensor, rows, stack = given.tensor, given.rows, given.tensor.stack
    if any(row.shape != tensor.shape or row.dtype != tensor.dtype for row in rows):
        if given.is_state:
            tensor.hold(torch.stack(rows))
        return True
    counted = given.versions != _versions(rows)
    if _torch.view_base(rows[0]) is _torch.view_base(stack) or (isinstance(stack, Shell) and not given.copied):
        return counted
    recorded = any(row.grad_fn is not node for row, node in zip(rows, given.histories, strict=True))
    if counted and recorded and not (stack.is_leaf and stack.requires_grad):
        with recording():
            standing_for(stack.copy_(torch.stack(rows)), rows)
    elif counted and not given.copied:
        torch.autograd.graph.increment_version(stack)
    elif given.copied and (counted or not _torch.in_func_transform()):
        values = torch.stack(given.memories).detach()
        if counted or not _known_equal(values, stack):
            # BatchNorm writes without counting, and its backward must not find that this did count.
            stack.data.copy_(values)
            return True
    return counted


def _known_equal(values: Tensor, stack: Tensor) -> bool:
    return is_ordinary(values) and not values.is_meta and not _torch.is_watched() and torch.equal(values, stack)


def _common(name: str, values: list[Any]) -> Any:
    value = Merger(stack=None)(values)
    if isinstance(value, PerMember):
        raise RuntimeError(f"Members set the attribute {name!r} of a parameter to different values. Use a buffer.")
    return value


def _write_parameter(given: _Rows) -> bool:
    """Rows share the stack's memory, so only assignments to `.data`, `.grad` and `.requires_grad` are left to do."""
    tensor, rows, stack = given.tensor, given.rows, given.tensor.stack
    changed, forms = given.versions != _versions(rows), _forms(rows)
    if stack.is_leaf and forms == given.forms and not forms[-1]:
        _write_gradients(stack, rows, given.grads)
        return changed
    for row in rows:
        if row.shape != stack.shape[1:] or row.dtype != stack.dtype:
            raise cannot_resize(f"changes one from {list(stack.shape[1:])} to {list(row.shape)}, or its dtype")
    if forms[len(rows) : -1] != given.forms[len(rows) : -1]:
        stack.data, changed = torch.stack([row.data for row in rows]), True  # The graph may have saved the old memory.
    if stack.is_leaf:
        _write_gradients(stack, rows, given.grads)
        if len(flags := {row.requires_grad for row in rows}) > 1:
            raise RuntimeError("Members cannot differ in requires_grad. To stop some, use abreast.optim's freeze.")
        stack.requires_grad_(flags.pop())
    for name in {name for row in rows for name in marks_of(row)} - {"__reduce_ex__"}:
        vars(tensor)[name] = _common(name, [vars(row).get(name, Missing) for row in rows])
    return changed


def _write_gradients(stack: Tensor, rows: Sequence[Tensor], before: Sequence[Tensor | None]) -> None:
    present = [index for index, grad in enumerate(gradients_of(rows)) if grad is not None]
    if not present:
        stack.grad = None
    elif any(row.grad is not grad for row, grad in zip(rows, before, strict=True)):
        if stack.grad is None:
            stack.grad = torch.zeros_like(stack)
        for index, row in enumerate(rows):
            stack.grad.data[index] = absence.ABSENT if row.grad is None else row.grad.detach()
        if len(present) < len(rows) or absence.present(stack, stack.grad) is not None:
            absence.set_present(stack, present)
