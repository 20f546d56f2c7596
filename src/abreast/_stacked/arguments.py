"""A stacked call's arguments and its result."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sized
from typing import Any

import torch
from torch import Tensor, nn

from abreast._core import private
from abreast._core.gather import gather
from abreast._core.shell import Shell
from abreast._core.tree import TreeMap, leaves, map_tree
from abreast._stacked.lineage import own_copies
from abreast._stacked.objects import Merger, ObjectMap, PerMember, parts_of, refill
from abreast._stacked.slices import Slices
from abreast._stacked.tensor import Stacked, wrap


class Each(tuple[Any]):
    """What `abreast.each` returns. As a tuple of its one value, it is a container that `TreeMap` looks into."""

    def __repr__(self) -> str:
        return f"each({self[0]!r})"


def each(values: Any) -> Any:
    """Mark an argument of an `Ensemble` or of `call_each`, so that member i sees `values[i]`.

    Args:
        values: A tensor [N, *shape]; a list or tuple of N values of any kind; or a dict or dataclass whose tensors
            are all [N, *shape]. The result may stand at any depth of lists, dicts and dataclasses.
    """
    if isinstance(values, (Tensor, Each)):
        return values if isinstance(values, Each) else Each([values])
    if isinstance(values, (str, bytes)) or not (isinstance(values, Sized) or leaves(values)):
        raise TypeError(f"each takes a tensor or a list with one item for each member, but got {values!r}.")
    return Each([values])


def _plain(tensor: Tensor) -> Tensor:
    return gather(tensor) if isinstance(tensor, Shell) and type(tensor) is not Stacked else tensor


def _check_length(length: int | None, count: int, found: str) -> None:
    if length != count:
        raise ValueError(
            f"abreast.each got {found}, but there are {count} members. Give it a leading axis of {count}, or drop "
            "each if all members are to see the whole value."
        )


def _is_indexed(values: Any) -> bool:
    return not isinstance(values, (Tensor, Mapping)) and isinstance(values, Sized) and not hasattr(values, "_fields")


def _stacked(tensor: Tensor, count: int) -> Stacked:
    if tensor.shape[:1] != (count,):
        _check_length(None, count, f"a tensor of shape {list(tensor.shape)}")
    return wrap(gather(tensor) if isinstance(tensor, Shell) else tensor)


def spread(values: Any, count: int) -> tuple[Any, TreeMap | None]:
    """What stands for `each(values)` in a fused call, and the map that made it, if one did."""
    if _is_indexed(values):
        _check_length(len(values), count, f"{len(values)} values")
        return Merger()([map_tree(_plain, value) for value in values]), None

    mapper = TreeMap(lambda tensor: _stacked(tensor, count))
    return mapper(values), mapper


class Arguments(TreeMap):
    """`args` and `kwargs`, with stacked tensors for `each`, and `share(tensor)` for every other tensor."""

    def __init__(self, args: Any, kwargs: Any, count: int, share: Callable[[Tensor], Tensor]) -> None:
        super().__init__(share)
        self.count = count
        #: The caller's stacks, the ids of what `share` gave, and whether any Python value differs between members.
        self.stacks: list[Tensor] = []
        self.shared: dict[int, Tensor] = {}
        self.differ = False
        self._inner: list[TreeMap] = []
        self._simple = True
        self.args = tuple(map(self, args))
        self.kwargs = {key: self(value) for key, value in kwargs.items()}

    def _map(self, value: Any) -> Any:
        if isinstance(value, Each):
            if type(value[0]) is Tensor:
                self.stacks.append(value[0])
                return _stacked(value[0], self.count)
            result, mapper = spread(value[0], self.count)
            self.differ |= isinstance(result, PerMember)
            self.stacks += [x.stack for x in leaves(result) if type(x) is Stacked]
            if mapper is not None and not isinstance(result, Tensor):
                self._inner.append(mapper)
            return result
        if type(value) is Stacked:  # From an earlier call.
            _check_length(len(value.stack), self.count, f"a stacked tensor of {len(value.stack)} members")
            self.stacks.append(value.stack)
            return value
        if isinstance(value, Tensor):
            value = _plain(value)
            if type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided:
                value = self.function(value)
                self.shared[id(value)] = value
            return value
        self._simple = False
        return super()._map(value)

    def opened(self) -> list[tuple[Any, dict[Any, Any]]]:
        """What the mutable arguments hold now, for `objects.undo`. Notes the stacks in them, too."""
        if self._simple:
            return []

        def note(value: Any) -> Any:
            self.stacks += [value.stack] if type(value) is Stacked else []
            return value

        walk = ObjectMap(note, self._sealed())
        walk((self.args, self.kwargs))
        return walk.opened

    def _sealed(self) -> list[tuple[Any, Any]]:
        return [(old, old) for old, _ in self._seen.values() if isinstance(old, nn.Module) or callable(old)]

    def of_member(self, index: int, slices: Slices) -> tuple[Any, Any]:
        """(args, kwargs) for one turn of a loop."""
        copies = [(tensor, slices.own_copy(tensor)) for tensor in self.shared.values()]
        pick = slices.picker(index, [*self._sealed(), *copies])
        return tuple(map(pick, self.args)), {key: pick(value) for key, value in self.kwargs.items()}

    def join(self, turns: list[tuple[Any, Any]], slices: Slices) -> None:
        """Carry what members did to their copies of mutable arguments over to the arguments themselves."""
        restore, merge = slices.restorer(self._sealed(), copies=True), Merger(by_leaf=True)
        columns = zip(*([*args, *kwargs.values()] for args, kwargs in turns), strict=True)
        for value, column in zip([*self.args, *self.kwargs.values()], columns, strict=True):
            if column[0] is not value and not isinstance(value, (Tensor, tuple)) and parts_of(value) is not None:
                merged = merge([restore(own) for own in column])
                if isinstance(merged, PerMember):
                    raise RuntimeError(
                        f"Members left different things in their shared {type(value).__name__} argument. Give each "
                        "its own, with abreast.each([...])."
                    )
                refill(value, parts_of(merged) or {})

    def finish(self) -> None:
        """Carry what the call did to copied containers over to the caller's own."""
        for mapper in self._inner:
            mapper.write_back(lambda x: x.stack if type(x) is Stacked else own_copies(x, self.count))
        if not self._simple:
            self.write_back(lambda tensor: tensor)


class Result(TreeMap):
    """Maps a call's result to plain tensors [N, *shape], each with memory of its own, as `torch.stack` gives."""

    def __init__(self, count: int, lasting: Any) -> None:
        super().__init__(self._stack)
        self.count, self.lasting = count, lasting

    def _stack(self, tensor: Tensor) -> Tensor:
        if type(tensor) is not Stacked:
            return own_copies(tensor, self.count).contiguous()
        stack = tensor.stack
        if stack.layout != torch.strided:
            return stack
        if private.storage_id(stack) in self.lasting:
            return stack.clone(memory_format=torch.contiguous_format)
        return stack.contiguous()

    def _map(self, value: Any) -> Any:
        if not isinstance(value, PerMember):
            return super()._map(value)
        if all(isinstance(item, Tensor) for item in value):
            raise ValueError(
                f"Members returned tensors of shapes {[list(item.shape) for item in value]}, which cannot be stacked. "
                "Pad them to one shape, or call each ensemble.member(i)."
            )
        return list(value)
