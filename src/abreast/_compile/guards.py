"""`Guards`: tells whether all that some code can have read is still as it was. A replay is right only while it is."""

from __future__ import annotations

from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, compress, islice
from operator import attrgetter, is_not, ne
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._compile.arguments import is_value
from abreast._compile.reach import Reach
from abreast._compile.tables import CLASS, Place, Slot, Table
from abreast._state.contents import refill
from abreast._state.modules import is_constant
from abreast._state.variables import Missing, Variable

_contents = attrgetter("cell_contents")
SETTINGS = Place("grad mode, autocast or another setting of torch", None)


class Change(NamedTuple):
    """`is_lasting` if an object has been replaced, so that the old state will hardly come back."""

    place: Place
    is_lasting: bool = False
    slot: Slot | None = None
    value: Any = Missing


def is_same(old: Any, new: Any) -> bool:
    """Whether code could not tell the two apart. 1, 1.0 and True differ, as do 0.0 and -0.0."""
    if old is new:
        return True
    return is_value(old) and type(old) is type(new) and repr(old) == repr(new)


class Guards:
    """A check takes microseconds while nothing has been written, as each dict has a version and all loops are in C.

    `tensors` are those that were reached. If the user binds a name to another tensor of the same kind, such as a global
    to the next batch, that one takes its place.
    """

    def __init__(self, reach: Reach) -> None:
        self._reach, self.generators, self.obstacle = reach, reach.generators, reach.obstacle
        self.tensors = [tensor for tensor, _ in reach.tensors]
        #: Those that may have a `.grad`.
        self.leaves = [x for x in self.tensors if x.is_leaf and (x.requires_grad or x.grad is not None)]
        #: Counts the checks that found a free item of a table, such as a learning rate, perhaps changed.
        self.edits = 0
        self._positions = {id(tensor): position for position, tensor in enumerate(self.tensors)}
        self._dicts = [each.table for each in reach.tables]
        self._versions = list(map(_torch.dict_version, self._dicts))
        self._collections, self._cells = [x for x, _ in reach.collections], [x for x, _ in reach.cells]
        self._lengths, self._items = list(map(len, self._collections)), list(chain(*self._collections))
        self._values = list(map(_contents, self._cells))
        self._read = [reader() for reader, _ in reach.readers]
        self._owners, self._hooks = self._owners_now(), self._hooks_now()
        self._addresses, self._sharing = list(map(Tensor.data_ptr, self.tensors)), sharing_of(self.tensors)
        self._are_alike, self._is_as_set = _torch.tensor_check(self.tensors), _torch.settings_check()
        self._settings = _other_settings()
        kinds = filter(_torch.has_autocast, {"cpu", *(tensor.device.type for tensor in self.tensors)})
        self._autocast = {kind: (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in kinds}

    @property
    def objects(self) -> dict[int, Any]:
        """By id, all that was reached."""
        return self._reach.objects

    @property
    def codes(self) -> Container[int]:
        """The ids of the code whose reads are guarded."""
        return self._reach.reads.variables

    @contextmanager
    def settings(self) -> Iterator[None]:
        """A context in which autocast is as it was when these guards were made."""
        with ExitStack() as stack:
            for kind, (enabled, dtype) in self._autocast.items():
                stack.enter_context(torch.autocast(kind, dtype, enabled))
            yield

    @contextmanager
    def undoing_a_failure(self) -> Iterator[None]:
        """A run that ends early may not have put back what it changed for a while, as `train()` does after `eval()`."""
        tracks = [(x, x.requires_grad) for x in self.tensors if x.is_leaf]
        try:
            with torch.set_grad_enabled(torch.is_grad_enabled()):
                yield
        except BaseException:
            items = iter(self._items)
            for table in self._reach.tables:
                table.write_back()
            for cell, value in zip(self._cells, self._values, strict=True):
                cell.cell_contents = value
            for collection, length in zip(self._collections, self._lengths, strict=True):
                old = dict(enumerate(islice(items, length)))
                if not isinstance(collection, dict):
                    refill(collection, old)
            for x, requires_grad in tracks:
                if x.is_leaf and x.requires_grad != requires_grad:
                    x.requires_grad_(requires_grad)
            raise

    def _owners_now(self) -> list[Any]:
        return [*map(type, self._reach.owners), *map(id, map(vars, self._reach.owners))]

    def _hooks_now(self) -> list[Any]:
        return list(chain(*map(_torch.hook_tables, self.leaves)))

    def change(self, *, rebinding: bool = True) -> Change | None:
        """Something that has changed, or None. Without `rebinding`, no tensor may take another's place."""
        if not self._is_as_set() or _other_settings() != self._settings:
            return Change(SETTINGS)
        return self.change_in_state(rebinding)

    def change_in_state(self, rebinding: bool) -> Change | None:
        if (versions := list(map(_torch.dict_version, self._dicts))) != self._versions:
            for position in list(compress(range(len(versions)), map(ne, versions, self._versions))):
                if found := self._change_in(self._reach.tables[position], rebinding):
                    return found
                self._versions[position] = versions[position]
        try:
            is_rebound = any(map(is_not, map(_contents, self._cells), self._values))
        except ValueError:  # A cell has been emptied.
            is_rebound = True
        if is_rebound and (found := self._change_in_cells(rebinding)):
            return found
        items = chain(*self._collections)
        if list(map(len, self._collections)) != self._lengths or any(map(is_not, items, self._items)):
            return self._change_in_collections(rebinding)
        for (reader, place), old in zip(self._reach.readers, self._read, strict=True):
            if (new := reader()) is not old and not is_same(old, new):
                return Change(place)
        if self._owners_now() != self._owners:
            return Change(CLASS, True)
        return self._change_in_tensors(rebinding)

    def _change_in(self, table: Table, rebinding: bool) -> Change | None:
        now = table.read()
        for key in {**table.items, **now}:
            old, new = table.items.get(key, Missing), now.get(key, Missing)
            is_free = key in table.free and not any(x is Missing or isinstance(x, Tensor) for x in (old, new))
            if old is not new and not is_free and not self._accepts(old, new, rebinding):
                return Change(
                    self._reach.place_of(table, key, exactly=True), _is_lasting(old), (id(table.table), key), new
                )
            table.items[key] = new
        self.edits += bool(table.free)
        return Change(table.place) if list(now) != list(table.items) else None

    def _change_in_cells(self, rebinding: bool) -> Change | None:
        for position, (cell, place) in enumerate(self._reach.cells):
            old, new = self._values[position], Variable(cell, "cell_contents").value
            if not self._accepts(old, new, rebinding):
                return Change(place, _is_lasting(old), (id(cell), None), new)
            self._values[position] = new
        return None

    def _change_in_collections(self, rebinding: bool) -> Change | None:
        items = iter(self._items)
        for (collection, place), length in zip(self._reach.collections, self._lengths, strict=True):
            old = [next(items) for _ in range(length)]
            if len(collection) != length or not all(map(is_same, old, collection)):
                return Change(place, False, (id(collection), None), collection)
        self._items = list(chain(*self._collections))
        return self.change_in_state(rebinding)

    def _accepts(self, old: Any, new: Any, rebinding: bool) -> bool:
        """Whether `new` can be where `old` was. A tensor can, if it is data that nothing else leads to."""
        if is_same(old, new):
            return True
        if not (rebinding and type(old) is type(new) is Tensor and id(old) in self._positions):
            return False
        is_data = not (old.requires_grad or new.requires_grad or vars(old) or vars(new) or old.grad is not None)
        if not is_data or self._reach.ways[id(old)] > 1 or id(new) in self.objects or new.layout != torch.strided:
            return False
        position = self._positions[id(new)] = self._positions.pop(id(old))
        self.tensors[position] = self.objects[id(new)] = new
        self._reach.tensors[position] = new, self._reach.tensors[position][1]
        self._reach.ways[id(new)] = self._reach.ways.pop(id(old))
        del self.objects[id(old)]
        return True

    def _change_in_tensors(self, rebinding: bool) -> Change | None:
        if not self._are_alike(*self.tensors):
            return Change(Place("the shape, dtype, device or requires_grad of a tensor", None))
        if any(map(is_not, self._hooks_now(), self._hooks)):
            return Change(Place("the hooks of a tensor", None), True)
        if (addresses := list(map(Tensor.data_ptr, self.tensors))) != self._addresses:
            moved = [i for i, (new, old) in enumerate(zip(addresses, self._addresses, strict=True)) if new != old]
            if not rebinding or not all(addresses[i] for i in moved) or sharing_of(self.tensors) != self._sharing:
                name, where = self._reach.tensors[moved[0]][1]
                return Change(Place(f"the .data of a tensor in {name}", where))
            self._addresses = addresses
        return None


def _is_lasting(old: Any) -> bool:
    return not is_constant(old) and old is not Missing and (isinstance(old, nn.Module) or not callable(old))


def _other_settings() -> tuple[Any, ...]:
    """Those that torch's own check leaves out."""
    modes = [getattr(mode, "device", mode) for mode in _torch.mode_stacks()[0]]
    return torch.is_inference_mode_enabled(), torch.is_anomaly_enabled(), _torch.saved_tensor_hooks(), modes


def sharing_of(tensors: list[Tensor]) -> list[Any]:
    """Equal for lists in which the same positions share memory, at the same distances."""
    first: dict[int, tuple[int, int]] = {}
    found = []
    for position, tensor in enumerate(tensors):
        owner, offset = first.setdefault(_torch.storage_id(tensor), (position, tensor.data_ptr()))
        found.append((owner, tensor.data_ptr() - offset))
    return found
