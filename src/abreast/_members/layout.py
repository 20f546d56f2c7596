"""Lets `apply` change which parameters and children the members have, as pruning and `weight_norm` do."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import nn
from torch.nn.utils import parametrize

from abreast import _torch
from abreast._members import checks, stacking, trunks
from abreast._state.contents import refill
from abreast._state.modules import call_hooks, modules_of
from abreast._state.objects import find_in


class _Layout(NamedTuple):
    kind: type[nn.Module]
    parameters: dict[str, Any]
    children: dict[str, Any]
    #: The keys of its forward and backward hooks.
    hooks: set[int]

    @classmethod
    def of(cls, module: nn.Module) -> _Layout:
        hooks = {number for table in call_hooks(vars(module)) for number in table}
        return cls(type(module), dict(module._parameters), dict(module._modules), hooks)


def _remove_hooks(module: nn.Module, numbers: set[int]) -> None:
    for table in call_hooks(vars(module)):
        for number in numbers.intersection(table):
            del table[number]


def _common(parameters: dict[str, Any], others: dict[str, Any]) -> dict[str, Any]:
    """Those of `parameters` that `others` has too. A turn itself takes the values of one that is replaced."""
    return {name: x for name, x in parameters.items() if x is not None and others.get(name) is not None}


class Layouts:
    """Takes each member's changes of layout out of its turn, which cannot keep them, and makes them once for all."""

    def __init__(self, stacks: stacking.Stacks, count: int) -> None:
        self._stacks, self._count, self._modules = stacks, count, modules_of(stacks.root)
        self._before = list(map(_Layout.of, self._modules))
        # For each turn, the layouts that it began and ended with.
        self._given: list[list[_Layout]] = []
        self._left: list[list[_Layout]] = []
        # From the id of a row or a shadow that a turn was given, to its stack or its module.
        self._origins: dict[int, Any] = {id(None): None}

    @contextmanager
    def turn(self, root: nn.Module) -> Iterator[None]:
        """The block is one member's turn on `root`, a shadow."""
        shadows = modules_of(root)
        for shadow in filter(parametrize.is_parametrized, shadows):  # torch adds and removes properties of its class.
            kind = type(shadow)
            shadow.__class__ = type(kind.__name__, kind.__bases__, dict(vars(kind)))
        self._given.append(given := list(map(_Layout.of, shadows)))
        for own, real, shadow, module in zip(given, self._before, shadows, self._modules, strict=True):
            self._origins[id(shadow)] = module
            self._origins |= {id(x): real.parameters[name] for name, x in own.parameters.items()}
            self._origins |= {id(x): real.children[name] for name, x in own.children.items()}
        try:
            yield
            self._left.append(list(map(_Layout.of, shadows)))
            if len(self._left) == self._count:
                for place in range(len(shadows)):
                    self._check(place)
        finally:
            for own, real, shadow in zip(given, self._before, shadows, strict=True):
                refill(shadow._parameters, own.parameters | _common(shadow._parameters, own.parameters))
                refill(shadow._modules, own.children)
                shadow.__class__ = real.kind

    def _outline(self, layout: _Layout, before: _Layout) -> list[Any]:
        """What members must agree in."""

        def parameter(name: str, x: Any) -> Any:
            if x is not None and before.parameters.get(name) is not None:
                return "kept"
            return id(self._origins[id(x)]) if id(x) in self._origins else (x.shape, x.dtype, x.requires_grad)

        is_parametrized = "parametrizations" in layout.children
        return [
            layout.kind.__bases__ if is_parametrized else layout.kind,
            [(name, parameter(name, x)) for name, x in layout.parameters.items()],
            [(name, id(self._origins.get(id(x), "new"))) for name, x in layout.children.items()],
        ]

    def _check(self, place: int) -> None:
        before, column = self._before[place], [turn[place] for turn in self._left]
        first, *others = (self._outline(layout, before) for layout in column)
        problem = None
        is_changed = any(outline != self._outline(self._given[0][place], before) for outline in (first, *others))
        if is_changed and trunks.MARK in vars(self._modules[place]):
            problem = "in the trunk that the members share. Change that before stacking"
        elif self._count < self._stacks.total:
            if is_changed:
                problem = "in a subset alone. Call apply on the whole ensemble"
        elif any(outline != first for outline in others):
            problem = "in another way for each member. Change all alike, or build one Ensemble for each kind"
        for children in () if problem else self._new_children(column).values():
            if find_in(children, lambda x: isinstance(x, nn.Module) and id(x) in self._origins):
                problem = "to a module that holds an existing one. Change each ensemble.member(i), and stack those"
                break
            checks.check(children)
        if problem:
            raise RuntimeError(f"apply changes the class, parameters or children of {before.kind.__name__} {problem}.")

    def _new_children(self, column: Sequence[_Layout]) -> dict[str, list[nn.Module]]:
        names = [name for name, child in column[0].children.items() if id(child) not in self._origins]
        return {name: [layout.children[name] for layout in column] for name in names}

    def undo(self) -> None:
        """After an error. The first member's turn adds its hooks to the modules' own tables."""
        for module, before in zip(self._modules, self._before, strict=True):
            _remove_hooks(module, _Layout.of(module).hooks - before.hooks)

    def keep(self) -> None:
        """After the last turn: give the modules the new layout."""
        made: dict[tuple[int, ...], Any] = {}

        def stacked(own: Sequence[Any]) -> Any:
            """A parameter that has only moved stays the same object, so an optimizer goes on training it."""
            if id(own[0]) in self._origins and all(self._origins.get(id(x)) is self._origins[id(own[0])] for x in own):
                return self._origins[id(own[0])]
            if (key := tuple(map(id, own))) not in made:
                made[key] = new_child(own) if isinstance(own[0], nn.Module) else stacking.stack_leaves(list(own))
            return made[key]

        def table(column: Sequence[dict[str, Any]]) -> dict[str, Any]:
            return {name: stacked([own[name] for own in column]) for name in column[0]}

        def new_child(own: Sequence[nn.Module]) -> nn.Module:
            child, shared = stacking.stack(own)
            self._stacks.shared.extend(shared)
            for module, *column in zip(modules_of(child), *map(modules_of, own), strict=True):
                module._parameters |= table([each._parameters for each in column])
            return child

        if self._count < self._stacks.total:
            return
        for place, (module, before) in enumerate(zip(self._modules, self._before, strict=True)):
            column, given = [turn[place] for turn in self._left], self._given[0][place]
            _remove_hooks(module, before.hooks.difference(*(layout.hooks for layout in column)))
            if vars(column[0].kind).keys() != vars(before.kind).keys() or column[0].kind is not given.kind:
                module.__class__ = column[0].kind
            if self._outline(column[0], before) == self._outline(given, before):
                continue
            parameters = table([layout.parameters for layout in column])
            refill(module._parameters, parameters | _common(before.parameters, parameters))
            refill(module._modules, table([layout.children for layout in column]))
            _torch.rederive(module)
