"""A call of members under `torch.export`, where tensors have no values and the graph must show every write."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from abreast import _torch
from abreast._autograd.copies import recording
from abreast._dispatch.shell import memory_id
from abreast._explain.report import warn_once
from abreast._members.slices import Slices
from abreast._ops.op import Op
from abreast._ops.operands import ATOMS
from abreast._stacked.number_rules import NumbersTransform
from abreast._stacked.rules.pointwise import to_python
from abreast._stacked.tensor import REFUSALS, RULES, Stacked, cannot_resize, marks_of, stack_or_plain
from abreast._state.contents import Parts, changes, has_changed, is_mutable, object_parts, parts_of, put, refill, undo
from abreast._state.modules import modules_of
from abreast._state.tree import leaves

# For each export, what its calls have assigned in each ensemble. It is None while one of them runs.
_assigned = weakref.WeakKeyDictionary[Any, dict[nn.Module, list[tuple[Any, Parts]] | None]]()


@contextmanager
def leaving_as_it_was(root: nn.Module, shared: Iterable[Any]) -> Iterator[None]:
    """Show what the block assigns in the modules of `root` to later blocks of this export, and to no one else.

    Torch restores only the modules that it can list, and an Ensemble hides its root. `shared` objects are the user's.
    """
    assigned = _assigned.setdefault(_torch.current_export(), {})
    if (earlier := assigned.get(root, [])) is None:
        yield
        return
    modules = modules_of(root)
    original = _mutable_state(modules, shared)
    for value, parts in earlier:
        (put if isinstance(value, dict) else refill)(value, parts)
    assigned[root], buffers = None, [dict(module._buffers) for module in modules]
    try:
        with _torch.no_module_proxies():  # They would outlive the attributes of the shadows that they stand for.
            yield
        for module, before in zip(modules, buffers, strict=True):
            _write_buffers_in_place(module, before)
        earlier = [(value, _changes(value, parts)) for value, parts in original if has_changed(value, parts)]
        _warn_of_kept_tensors(original)
    finally:
        assigned[root] = earlier
        undo(original)


def _mutable_state(modules: list[nn.Module], shared: Iterable[Any]) -> list[tuple[Any, Parts]]:
    """The modules' attributes and the containers and objects in them, each with its parts."""
    found, seen, queue = [], set(map(id, shared)), list[Any](map(vars, modules))
    for value in queue:
        if type(value) not in ATOMS and id(value) not in seen and (parts := object_parts(value)) is not None:
            seen.add(id(value))
            found += [(value, parts)] if is_mutable(value) else []
            queue += parts.values()
    return found


def _changes(value: Any, before: Parts) -> Parts:
    """For a dict only the changed items, since others may change between blocks, as `eval()` does `training`."""
    return changes(before, value) if isinstance(value, dict) else parts_of(value) or {}


def _warn_of_kept_tensors(original: list[tuple[Any, Parts]]) -> None:
    new = [changes(parts, parts_of(value) or {}) for value, parts in original if has_changed(value, parts)]
    if any(_torch.is_exported(stack_or_plain(tensor)) for tensor in leaves(new)):
        warn_once(
            "The members keep a tensor in a plain attribute, which an exported program does not carry from one call to "
            "the next. If the next call needs it, keep it in a buffer.",
            category=UserWarning,
        )


def _write_buffers_in_place(module: nn.Module, before: dict[str, Tensor | None]) -> None:
    """A program keeps a buffer's new value only if its graph copies that into the old tensor."""
    for name, old in before.items():
        if old is None or (new := module._buffers.get(name)) is old:
            continue
        if new is None or (new.shape, new.dtype) != (old.shape, old.dtype):
            raise RuntimeError(
                f"The members give {type(module).__name__}.{name} another shape or dtype than {list(old.shape[1:])} "
                f"and {old.dtype}, which an exported program cannot do to a buffer. Return the value, and pass it in."
            )
        module._buffers[name] = old.copy_(new.detach())


class ExportedMembers(NumbersTransform):
    """The fused attempt. Wherever it would need values it gives way to the loop, which torch takes for plain code."""

    def run_rule(self, op: Op) -> Any:
        if (entry := RULES.get(op.func)) is not None and entry.rule is to_python:
            raise self.diverged("members' own values reach Python, and an export cannot tell whether they agree")
        if op.name == "data=":
            raise _cannot_assign_data()
        try:
            return super().run_rule(op)
        except REFUSALS:  # Such as comparing the shapes of what each member's mask has selected.
            raise self.diverged(f"{op.name} cannot be exported for all members at once") from None

    def _own(self, tensor: Tensor, op: Op) -> None:
        if type(tensor) is not Stacked:  # The export knows a tensor by its identity, so it must stay what it is.
            raise self.diverged(f"{op.name} changes a tensor that all members share, which each must do in its turn")

    def check_generator(self) -> None:
        """An export draws nothing, and records no seeds."""


class ExportedSlices(Slices):
    """Rows are plain views, so a member's writes reach the stacks in the graph. The loop must run in `watching()`."""

    def __init__(self, count: int) -> None:
        super().__init__(count)
        self._views: dict[int, tuple[Stacked, list[Tensor]]] = {}
        self._writes = _Writes()

    def watching(self) -> TorchFunctionMode:
        return self._writes

    def _rows_of(self, tensor: Stacked, is_state: bool) -> list[Tensor]:
        if (key := id(tensor.stack)) not in self._views:
            with recording():
                rows = [tensor.stack[index] for index in range(self.count)]
            for row in rows:
                vars(row).update(marks_of(tensor))
                if isinstance(tensor, nn.Parameter):
                    _torch.as_parameter(row)
            self._views[key] = tensor, rows
            self._origins.update({id(row): (row, tensor) for row in rows})
        return self._views[key][1]

    def replace(self, parameter: Stacked, index: int, new: Tensor) -> None:
        if new is not self._views[id(parameter.stack)][1][index]:
            raise cannot_resize("replaces one during an export")

    def write_back(self) -> None:
        for key, (tensor, rows) in self._views.items():
            is_written = memory_id(rows[0]) in self._writes.memories
            (self.written if is_written else self.unwritten).add(key)
            if is_written and any(row.shape != tensor.shape for row in rows):
                raise RuntimeError(
                    f"The members change the shape of a tensor {list(tensor.shape)} in place, which an exported "
                    "Ensemble cannot do. Use the operation that returns a new tensor."
                )


class _Writes(TorchFunctionMode):
    """Notes the memory that is written to. There are no values to compare, and versions miss BatchNorm's writes."""

    def __init__(self) -> None:
        self.memories: dict[int, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op = Op(func, args, kwargs or {})
        if op.name == "data=":
            raise _cannot_assign_data()
        self.memories.update((memory_id(tensor), tensor) for tensor in op.written())
        return op.run()


def _cannot_assign_data() -> RuntimeError:
    return RuntimeError(
        "A member assigns to a tensor's .data, which an exported Ensemble cannot record. Write tensor.copy_(value)."
    )
