"""Gathers the results of a call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._autograd.copies import recording
from abreast._autograd.fingerprints import watch_result
from abreast._autograd.views import reads_as, shows_its_gradient, view_like
from abreast._dispatch.shell import LEVELS, Shell
from abreast._split.gradients import standing_for
from abreast._split.tensor import Split, aliased, geometry
from abreast._state.modules import WrapperBase, modules_of
from abreast._state.tree import leaves


class Gatherer:
    """Gathers split tensors on `device`. One that is a view of another among `results` becomes a view of its copy.

    `known` pairs split tensors with plain copies that exist already, as those of arguments and buffers do.
    """

    def __init__(self, results: Sequence[Tensor], device: torch.device, known: Sequence[tuple[Split, Tensor]]) -> None:
        self._device = device
        self._copies = {id(x): (x, plain) for x, plain in known if plain.device == device}
        self._known = list(self._copies.values())
        alias_sets = [x.aliases for x in results if isinstance(x, Split) and x.aliases is not None]
        tensors = [x for x in (*(x for x, _ in self._copies.values()), *results) if isinstance(x, Split)]
        self._bases = [x for x in tensors if x.aliases in alias_sets and _fills_its_memory(x)]
        self._bases.sort(key=lambda x: (not x.requires_grad, _torch.is_view(x.pieces[0])))

    def __call__(self, x: Split) -> Tensor:
        if id(x) not in self._copies:
            with recording(any(map(_torch.has_history, x.pieces))):
                self._copies[id(x)] = x, self._gathered(x)
        return self._copies[id(x)][1]

    def _gathered(self, x: Split) -> Tensor:
        if (view := self._mirrored(x)) is not None:
            return view
        base = next((base for base in self._bases if base.aliases is x.aliases), x)
        if base is x or not _is_plain_view(x, base) or (copy := self(base)).stride() != base.meta.stride():
            copy = standing_for(x, x.full_tensor(self._device))
            is_view = x.aliases is not None and x.aliases.base is not None and x.aliases.base() is not x
            # On one device, a write to a view would remove its hooks.
            if x.group.is_one_process and (x.is_copied_view or (is_view and x.hooks)):
                watch_result(copy)
            return copy
        return _view_like(x, x.meta, copy)

    def without_copying(self, x: Split) -> Tensor:
        """The known plain copy of `x`, or a view of one, so that writes go on reaching both. Failing that, `x`."""
        if id(x) in self._copies:
            return self._copies[id(x)][1]
        for base, plain in self._known:
            shares = x.aliases is not None and x.aliases is base.aliases and _fills_its_memory(base)
            if shares and _is_plain_view(x, base) and plain.stride() == base.meta.stride():
                return self._copies.setdefault(id(x), (x, _view_like(x, x.meta, plain)))[1]
        return x if (view := self._mirrored(x)) is None else self._copies.setdefault(id(x), (x, view))[1]

    def _mirrored(self, x: Split) -> Tensor | None:
        """If the fallback made `x` as a view of an argument: the same view of the caller's tensor."""
        aliases, piece = x.aliases, x.pieces[0]
        if aliases is None or x.axis is not None or not isinstance(aliases.source, Split):
            return None
        if isinstance(plain := self.without_copying(aliases.source), Split):
            return None
        has_history = _torch.has_history(piece)
        if has_history and (_is_watched(x) or x.is_copied_view or _torch.view_base(piece) is not aliases.copy):
            return None
        if geometry(aliases.copy) != (plain.shape, plain.stride(), 0) or not reads_as(piece, plain):
            return None
        return _view_like(x, piece, plain)


def _view_like(x: Split, layout: Tensor, base: Tensor) -> Tensor:
    has_history = _torch.has_history(x.pieces[0])
    with recording(has_history):
        return view_like(layout, base, detached=not has_history)


def gatherer_for(
    result: Any, output: torch.device, modules: Sequence[nn.Module], given: list[tuple[Split, Tensor]], transform: Any
) -> Gatherer:
    """Gathers `result` so that it goes on sharing memory with the arguments, buffers and attributes that it did.

    `given` pairs each split argument with the caller's tensor.
    """
    results, home = leaves(result), transform.group.home
    holders = modules if output == home else ()  # A module's attributes must stay on the home device.
    attributes, arguments = _attributes_among(holders, results), Gatherer([], home, given)
    buffers = [(x.source, x.copy) for x in transform.mirrors.values() if isinstance(x.source, Split)]
    buffers = [(x, buffer) for x, buffer in buffers if buffer is not None]
    for x, buffer in buffers:
        if not buffer.requires_grad and (alias := arguments.without_copying(x)) is not x:
            buffer.data = alias.detach()
    gather = Gatherer([*results, *(x for _, _, x in attributes)], output, [*given, *buffers])
    for table, name, x in attributes:
        table[name] = _holding(table[name], gather(x))
    for table, name, x in _attributes_among(holders, [x for x, _ in given]):
        table[name] = _holding(table[name], gather.without_copying(x))
    return gather


def _attributes_among(modules: Sequence[nn.Module], results: Sequence[Tensor]) -> list[tuple[Any, str, Split]]:
    """The attributes of `modules` that are among `results`, or share memory with one: the table, name and value."""
    splits = [x for x in results if isinstance(x, Split)]
    states = [vars(modules_of(m)[0] if isinstance(m, WrapperBase) else m) for m in modules if splits]
    tables = [state for state in states if not LEVELS.keys().isdisjoint(map(type, state.values()))]
    found = [(table, name, _held(value)) for table in tables for name, value in table.items()]
    return [
        (table, name, x)
        for table, name, x in found
        if type(x) is Split and any(x is y or (x.aliases is not None and x.aliases is y.aliases) for y in splits)
    ]


def _held(value: Any) -> Any:
    """An Ensemble keeps its members' attribute in a shell of its own, around the split tensor."""
    return value.parts()[0] if LEVELS.get(type(value), 0) > Split.level else value


def _holding(attribute: Shell, tensor: Tensor) -> Tensor:
    """`attribute`, with `tensor` for what `_held` gives."""
    return tensor if type(attribute) is Split else attribute.with_parts([tensor])


def _fills_its_memory(x: Split) -> bool:
    return x.meta.untyped_storage().nbytes() == x.meta.nbytes and not _torch.overlaps_itself(x.meta)


def _is_plain_view(x: Split, base: Split) -> bool:
    """Whether `x` is a view of `base` that nothing has used or hooked, so that a view of its copy will do."""
    piece, root = x.pieces[0], _torch.view_base(x.pieces[0])
    if not aliased(x.meta, base.meta) or not reads_as(piece, base):
        return False
    if not _torch.has_history(piece):
        return True
    return not _is_watched(x) and any(root is each for each in base.pieces)


def _is_watched(x: Split) -> bool:
    return x.used or x.hooks is not None or shows_its_gradient(x.pieces[0])
