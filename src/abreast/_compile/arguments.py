"""A call's arguments, as tensors that may be others next time, and a structure that may not."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container
from typing import Any

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._dispatch.shell import Shell
from abreast._state.contents import container_parts, is_mutable, parts_of
from abreast._state.modules import is_constant

_PLAIN = frozenset({Tensor, nn.Parameter})


def is_value(value: Any) -> bool:
    """Whether its class and its `repr` are all there is to it."""
    is_numpy_scalar = type(value).__module__ in ("numpy", "numpy.dtypes") and type(value).__hash__ is not None
    return is_numpy_scalar or is_constant(value) or type(value) is bytes


class Arguments:
    """Takes `args` and `kwargs` apart, but for those whose position or name is in `unused`.

    `values` has the others and, depth first, all that is inside each. Two calls with an equal `structure` have
    their `tensors` in the same places.
    """

    __slots__ = ("objects", "structure", "tensors", "values")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], unused: Container[Any] = ()) -> None:
        #: Objects that are neither tensors, containers nor constants. They must be the very same next time.
        self.objects: list[Any] = []
        if not kwargs and not unused and _PLAIN.issuperset(map(type, args)) and not any(map(vars, args)):
            self.values = self.tensors = list(args)
            self.structure: list[Any] = [len(args)]
        else:
            self.values, self.tensors, self.structure = [], [], [len(args), *kwargs]
            for key, value in (*enumerate(args), *kwargs.items()):
                if key not in unused:
                    self._add(value)
        if len(set(map(id, self.tensors))) < len(self.tensors):  # One tensor that is given twice is one input.
            self.structure.append([[id(x) for x in self.tensors].index(id(x)) for x in self.tensors])
            self.tensors = list({id(x): x for x in self.tensors}.values())

    def _add(self, value: Any) -> None:
        self.values.append(value)
        if type(value) in _PLAIN:
            self.tensors.append(value)
            self.structure.append(None)
            if vars(value):
                self._add(vars(value))
        elif is_value(value):
            self.structure.append((type(value), repr(value)))
        elif not isinstance(value, Shell) and (parts := container_parts(value)) is not None and _is_data(value):
            self.structure.append((type(value), *parts))
            for part in parts.values():
                self._add(part)
        else:
            self.objects.append(value)
            self.structure.append(id(value))

    def containers(self) -> list[tuple[Any, Any]]:
        """Each container that code could change, with its parts."""
        found = [x for x in self.values if not isinstance(x, Tensor) and container_parts(x) is not None]
        return [(value, parts_of(value)) for value in found if is_mutable(value)]


def _is_data(value: Any) -> bool:
    """Whether a container has nothing but its parts. A packed sequence hides its batch sizes."""
    is_packed = isinstance(value, torch.nn.utils.rnn.PackedSequence)
    return not is_packed and len(parts_of(value) or ()) == len(container_parts(value) or ())


class Signature:
    """Tells whether other arguments can take the place of these, which it does not keep alive.

    A tensor that the function also reaches in another way, as `known` says by id, must be the very same.
    `on_death` is called when an object among them, such as a model, is freed.
    """

    def __init__(self, arguments: Arguments, known: Container[int], on_death: Callable[[Any], None]) -> None:
        self._structure = arguments.structure
        # The id of an object is its own only while it lives.
        self._kept = [x for x in arguments.objects if not type(x).__weakrefoffset__]
        self._watched = [weakref.ref(x, on_death) for x in arguments.objects if type(x).__weakrefoffset__]
        self._are_alike = _torch.tensor_check(arguments.tensors)
        self._pinned = [(i, x) for i, x in enumerate(arguments.tensors) if id(x) in known]
        self._tracked = [(i, _tracking(x)) for i, x in enumerate(arguments.tensors) if x.requires_grad]

    def is_dead(self) -> bool:
        return any(reference() is None for reference in self._watched)

    def fits(self, arguments: Arguments) -> bool:
        tensors = arguments.tensors
        if arguments.structure != self._structure or not self._are_alike(*tensors):
            return False
        if self._watched and self.is_dead():
            return False
        if self._pinned and any(tensors[i] is not tensor for i, tensor in self._pinned):
            return False
        return not self._tracked or all(_tracking(tensors[i]) == tracking for i, tracking in self._tracked)


def _tracking(x: Tensor) -> tuple[bool, list[Any]]:
    """A recorded backward pass has run the hooks of a leaf. It never goes into any other."""
    return x.is_leaf, _torch.hooks_of(x) if x.is_leaf else []
