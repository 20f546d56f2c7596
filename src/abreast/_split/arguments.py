"""Decides which arguments of a call are the batch, and carries the model's changes to them back to the caller."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from abreast import _torch
from abreast._autograd.copies import recording
from abreast._autograd.parts import original_of
from abreast._devices import send
from abreast._dispatch.shell import Shell
from abreast._explain.report import note_fallback
from abreast._split.gradients import standing_for, standing_for_reshaped
from abreast._split.tensor import Split, can_split, geometry
from abreast._split.transform import SplitTransform
from abreast._split.writes import Mirror, assign, moved
from abreast._state.batch_axis import Batch
from abreast._state.contents import has_changed, is_mutable, is_object, parts_of, refill
from abreast._state.objects import ResultMap
from abreast._state.tree import Pair, TreeMap, leaves

Dims = dict[str, int | str | None]
#: In `dims`: the argument is a list with an entry for each sample.
SAMPLES = "samples"
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def _parameters(function: Any) -> list[inspect.Parameter]:
    if isinstance(function, torch.ScriptMethod):
        return [inspect.Parameter(each.name, _POSITIONAL[1]) for each in function.schema.arguments[1:]]
    return list(inspect.signature(function).parameters.values())


def check_dims(dims: Mapping[str, int | str | None] | None, module: nn.Module) -> Dims:
    """`dims`, if each of its names is a parameter of some public method of the model."""
    if not dims:
        return {}
    if not isinstance(dims, Mapping) or not all(type(x) is int or x in (None, SAMPLES) for x in dims.values()):
        raise TypeError(f"dims maps parameter names to an axis or None, as in {{'hidden': 1}}, but got {dims!r}.")
    names = [name for name in dir(type(module)) if not name.startswith("_") and not hasattr(nn.Module, name)]
    methods = [getattr(module, name) for name in names if inspect.isfunction(getattr(type(module), name))]
    own = _parameters(module.forward)
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in own):
        known = list(dict.fromkeys(each.name for method in (module.forward, *methods) for each in _parameters(method)))
        if unknown := [name for name in dims if name not in known]:
            raise ValueError(
                f"dims names {unknown[0]!r}, but no method of {type(module).__name__} has such a parameter. "
                f"Choose from {', '.join(map(repr, known))}."
            )
    return dict(dims)


class StandIn(NamedTuple):
    """The model gets `new` for the caller's `old`. Of a joined list, `entries` are all and `own` are the caller's."""

    old: Any
    new: Any
    entries: Sequence[Any] = ()
    own: slice | None = None


class Arguments(Batch):
    """The arguments of one call. `placed` gives the model its copies of them, and `hand_back` undoes that."""

    stand_ins: Sequence[StandIn] = ()

    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], dim: int, dims: Dims) -> None:
        super().__init__((args, kwargs), dim)
        self.function, self.args, self.kwargs, self.dims = function, args, kwargs, dims
        if dims:
            self._name_axes(self.by_name())
        for value in (*args, *kwargs.values()):
            if isinstance(value, PackedSequence):  # Its data is split as it enters an RNN.
                self.named |= dict.fromkeys(map(id, leaves(value)))
        self.batch = self.size()
        #: What the model gets for each tensor, by its id.
        self.ready: dict[int, Tensor] = {}
        # For each tensor that was moved but not split: its Mirror, and the copy, which the Mirror does not keep alive.
        self._moved: list[tuple[Mirror, Tensor]] = []
        # Each of the caller's tensors that the model gets a copy of, that copy, and its `_layout` at the start.
        self._given: list[tuple[Tensor, Tensor, Any, Any]] = []

    def by_name(self) -> dict[str, Any]:
        """The arguments, by the names of their parameters."""
        parameters = _parameters(self.function)
        names = [parameter.name for parameter in parameters if parameter.kind in _POSITIONAL]
        rest = {each.name: self.args[len(names) :] for each in parameters if each.kind is each.VAR_POSITIONAL}
        return {**dict(zip(names, self.args, strict=False)), **rest, **self.kwargs}

    def with_values(self, values: dict[str, Any], stand_ins: Sequence[StandIn]) -> Arguments:
        """The same call with other `values`, by name. They hold the `stand_ins`."""
        args = [x for name, x in values.items() if name not in self.kwargs]
        if any(each.kind is each.VAR_POSITIONAL for each in _parameters(self.function)):
            args += args.pop()
        kwargs = {name: values[name] for name in self.kwargs}
        new = Arguments(self.function, (*args, *self.args[len(args) :]), kwargs, self.dim, self.dims)
        new.stand_ins = stand_ins
        new.named |= dict.fromkeys(new.in_entries())
        return new

    def in_entries(self) -> set[int]:
        """The ids of the tensors in joined lists, which are whole."""
        return set(map(id, leaves([each.entries for each in self.stand_ins])))

    def names(self) -> dict[int, str]:
        """The name of the first parameter that each tensor is in, by its id."""
        return {id(x): name for name, value in reversed(self.by_name().items()) for x in leaves(value)}

    def _name_axes(self, values: dict[str, Any]) -> None:
        for name in self.dims.keys() & values.keys():
            value, axis = values[name], self.dims[name]
            if isinstance(axis, str):
                axis = None if isinstance(value, (list, tuple)) else 0
            for tensor in leaves(value):
                self.named[id(tensor)] = axis
                is_in_entry = tensor is not value and not tensor.ndim  # Such as the id in a sample's target.
                if axis is not None and self.axis(tensor) is None and not tensor.is_nested and not is_in_entry:
                    raise ValueError(
                        f"dims gives axis {axis} for {name!r}, which has shape {tuple(tensor.shape)}. "
                        "Give its batch axis, or None if it has none."
                    )

    def placed(self, transform: SplitTransform) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """What the model gets: the batch split, and other tensors on the home device."""
        ready = self.ready
        tracked = [x for x in self.tensors if not isinstance(x, Shell) and _torch.has_history(x)]
        has_computed = not all(x.is_leaf for x in tracked)
        transform.has_related_arguments = has_computed and len(self.tensors) > 1 and transform.group.is_one_process
        for tensor in self.tensors:
            if isinstance(tensor, Split) and not transform.splits:
                ready[id(tensor)] = whole = standing_for(tensor, tensor.full_tensor())
                Mirror(tensor, whole).watch(transform)
            elif id(tensor) not in ready and not isinstance(tensor, Shell):
                with recording() if _torch.has_history(tensor) else nullcontext():  # The model may enable gradients.
                    given = ready[id(tensor)] = self._place(tensor, transform)
                if given is not tensor and given.layout == torch.strided and not given.is_nested:
                    self._given.append((tensor, given, *_layout(given)))
        self._map = TreeMap(lambda tensor: ready.get(id(tensor), tensor))
        return tuple(map(self._map, self.args)), {name: self._map(value) for name, value in self.kwargs.items()}

    def _place(self, tensor: Tensor, transform: SplitTransform) -> Tensor:
        axis, group = self.axis(tensor), transform.group
        if group.size > 1 and axis is not None and (id(tensor) in self.named or tensor.shape[axis] == transform.batch):
            if not can_split(tensor):
                note_fallback(type(tensor).__name__, f"cannot be split, so it went whole to {group.home}")
            elif tensor.shape[axis] > 1 and transform.splits:
                return transform.argument(tensor, axis)
        copy = self.move(tensor, group.home)
        if copy is not tensor:
            self._moved[-1][0].watch(transform)
        return copy

    def move(self, tensor: Tensor, device: torch.device) -> Tensor:
        """`tensor` on `device`. `hand_back` carries writes to it over."""
        if tensor.device == device:
            return tensor
        copy = moved(tensor, device)
        self._moved.append((Mirror(tensor, copy), copy))
        return copy

    def splits(self) -> list[tuple[Split, Tensor]]:
        """Each split argument that still mirrors the caller's tensor, paired with that tensor."""
        given = [(given, x, aliases) for x, given, aliases, _ in self._given if isinstance(given, Split)]
        return [(split, x) for split, x, aliases in given if split.aliases is aliases]

    def given(self) -> set[int]:
        """The ids of all that the model has got."""
        return {id(new) for _, new in self._map.pairs()}

    def hand_back(
        self, result: Any, finish: Callable[[Tensor], Tensor], gathers: bool = True, known: Sequence[Pair] = ()
    ) -> Any:
        """Carry the call's writes over to the caller's tensors and containers, and return `result`.

        An argument in it becomes the caller's own object again, and any other tensor goes through `finish`,
        unless it is inside a value whose replacement is `known`.
        """
        for mirror, _ in self._moved:
            mirror.catch_up(Split.idle())  # The call's transform has ended.
        for tensor, given, aliases, before in self._given:
            if _torch.has_history(tensor) and (original := original_of(tensor)) is not None:
                original.look_through_copies()  # A loop of members has used rows of its own, and then written them.
            if _layout(given) != (aliases, before):
                _reshape_like(tensor, given, before if _layout(given)[0] == aliases else None)
        callers = [(self._map(each.new), each.old) for each in self.stand_ins]
        back = TreeMap(finish, [*self._map.inverse(), *known, *callers])
        self._map.refill_originals(back)
        for (given, old), each in zip(callers, self.stand_ins, strict=True):
            if each.own is None and not isinstance(old, Tensor) and is_mutable(old):
                refill(old, back(parts_of(given) or {}))
            elif type(old) is list and has_changed(given, dict(enumerate(map(self._map, each.entries)))):
                old[:] = list(map(back, given))[each.own or slice(None)]
        return _Outward(back, self._map, gathers)(result)


class _Outward(ResultMap):
    """Maps a call's result by `back`, also inside objects. One that the caller passed in stays the same object."""

    def __init__(self, back: TreeMap, inward: TreeMap, gathers: bool) -> None:
        super().__init__(back, back.pairs())
        self._passed_in, self._gathers = {id(old) for old, _ in inward.pairs()}, gathers

    def _map(self, value: Any) -> Any:
        # An object that was passed in may be passed again, so its plain tensors stay put.
        if isinstance(value, Tensor):
            stays = self._in_place and not (self._gathers and isinstance(value, Split))
            return value if stays else self.function(value)
        outer, self._in_place = self._in_place, self._in_place or (id(value) in self._passed_in and is_object(value))
        new, self._in_place = super()._map(value), outer
        return new


def _layout(tensor: Tensor) -> tuple[Any, Any]:
    """What identifies a tensor's memory, and the tensor's shape, strides and offset in it."""
    if isinstance(tensor, Split):
        return tensor.aliases, geometry(tensor.meta)
    return _torch.storage_id(tensor), geometry(tensor)


def _reshape_like(tensor: Tensor, given: Tensor, before: Any) -> None:
    """Do to the caller's tensor what `unsqueeze_`, `resize_`, `.data =` or their kin did to what the model was given.

    `before` is the geometry that `given` had, if it still has the same memory.
    """
    shape, strides, _ = _layout(given)[1]
    own = {} if before is None else dict(zip(zip(*before[:2], strict=True), tensor.stride(), strict=True))
    found = [own.get(axis) if axis[0] > 1 else axis[1] for axis in zip(shape, strides, strict=True)]
    if before is not None and None not in found and given.numel() == tensor.numel():
        with torch.set_grad_enabled(torch.is_grad_enabled() and not tensor.is_leaf):
            tensor.as_strided_(shape, found, tensor.storage_offset())  # type: ignore[arg-type]
        is_linked = isinstance(given, Split) and given.group.is_one_process and not _torch.is_view(tensor)
        if is_linked and torch.is_grad_enabled() and tensor.grad_fn is not None:
            with _torch.uncounted_writes((tensor,)):  # Its new node must show the model's uses since the change.
                assign(Split.idle(), tensor, given)
            standing_for_reshaped(given, tensor)  # type: ignore[arg-type]
    else:
        tensor.data = (
            given.full_tensor(tensor.device) if isinstance(given, Split) else send(given, tensor.device)
        ).detach()
