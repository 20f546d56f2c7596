"""How an Ensemble holds an Ensemble that is inside each of its members.

With N outer members and M inner ones, an inner parameter is [N, M, *shape], and needs no more. But an inner Ensemble
also keeps stacked tensors and `PerMember`s in attributes, and the outer one would take those for its own. So there
each is put in a `Box`, an ordinary object, which is opened for the length of an inner call.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from abreast._dispatch.stack import MEMBERS
from abreast._members import registry
from abreast._members.objects import PerMember
from abreast._stacked.tensor import Stacked, wrap
from abreast._state.modules import State, is_wrapper, modules_of, object_names
from abreast._state.objects import ObjectMap
from abreast._state.tree import Pair

#: The `_level` of an inner Ensemble. The outer one's transform does not make way for it.
INNER = MEMBERS + 1


@dataclass(eq=False)
class Box:
    """`values` is a stack [M, *shape], or a tuple of M values. `depth` counts the Ensembles further out, less one."""

    values: Any
    depth: int = 0


def with_wrappers(root: nn.Module) -> list[nn.Module]:
    """`modules_of(root)`, and then the Ensembles inside it."""
    wrappers: list[nn.Module] = []
    return modules_of(root, wrappers) + wrappers


class _StateMap(ObjectMap):
    """Maps the attributes of the modules of `root`."""

    def __init__(self, root: nn.Module, known: Iterable[Pair] = (), *, in_place: bool = True) -> None:
        tree = with_wrappers(root)
        super().__init__(lambda x: x, [*zip(tree, tree, strict=True), *known])
        self.modules, self._in_place = [module for module in tree if not is_wrapper(module)], in_place

    def mapped(self, module: nn.Module) -> State:
        return {name: self(vars(module)[name]) for name in object_names(vars(module))}

    def apply(self) -> None:
        for module in self.modules:
            vars(module).update(self.mapped(module))


class Boxing(_StateMap):
    def _map(self, value: Any) -> Any:
        if isinstance(value, Box):
            return Box(self(value.values), value.depth + 1)
        if isinstance(value, PerMember):
            return Box(tuple(map(self, value)))
        return Box(value.stack) if type(value) is Stacked else super()._map(value)


class Unboxing(_StateMap):
    def _map(self, value: Any) -> Any:
        if not isinstance(value, Box):
            return super()._map(value)
        if value.depth:
            return Box(self(value.values), value.depth - 1)
        return wrap(value.values) if isinstance(value.values, Tensor) else PerMember(map(self, value.values))


def _outermost(root: nn.Module) -> list[Any]:
    wrappers = list(filter(is_wrapper, with_wrappers(root)))
    further_in = {id(module) for wrapper in wrappers for module in with_wrappers(wrapper._wrapped)}
    return [wrapper for wrapper in wrappers if id(wrapper) not in further_in]


def inner_ensembles(root: nn.Module, axes: int = 1) -> Iterator[tuple[Any, int]]:
    """Each Ensemble inside the stacked module `root`, and how many of its parameters' axes count members."""
    for ensemble in _outermost(root):
        yield ensemble, axes + 1
        yield from inner_ensembles(ensemble._wrapped, axes + 1)


def shared_by(ensemble: Any) -> tuple[State, str]:
    """Where an inner Ensemble's `_shared` and `_copied` are: among its model's attributes, as outer members differ."""
    return vars(modules_of(ensemble)[0]), f"_abreast_shared_{ensemble._member_axes}"


def boxed_states(member: nn.Module) -> dict[int, State]:
    """By a module's id, the attributes that it has in their place once `member` is stacked. That stays as it is."""
    states: dict[int, State] = {}
    for ensemble in _outermost(member):
        boxing = Boxing(ensemble._wrapped, in_place=False)
        states |= {id(module): boxing.mapped(module) for module in boxing.modules}
        if ensemble._shared or ensemble._copied:
            states[id(boxing.modules[0])][shared_by(ensemble)[1]] = ensemble._shared, ensemble._copied
    return states


def fill_inner(new: nn.Module, old: Any, wrapped: nn.Module) -> None:
    """Make the blank `new` an inner Ensemble like `old`, of the model `wrapped`."""
    vars(new).update({name: copy.copy(value) for name, value in vars(old).items() if name != "_wrapped"})
    vars(new).update(_wrapped=wrapped, _shared=[], _copied=(), _level=INNER)


def make_independent(member: nn.Module) -> None:
    """Turn the inner Ensembles of a member that has been copied out into ordinary ones."""
    for ensemble in _outermost(member):
        Unboxing(ensemble._wrapped).apply()
        state, name = shared_by(ensemble)
        shared, copied = state.pop(name, ([], ()))
        vars(ensemble).update(_shared=shared, _copied=copied, _level=MEMBERS)
        registry.register(ensemble._wrapped)
