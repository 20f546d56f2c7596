"""From N modules to one that holds their stacks, and back to one member."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from abreast import _torch
from abreast._explain.report import warn_once
from abreast._members import inner_state, trunks
from abreast._members.changes import Changes
from abreast._members.inner_state import with_wrappers
from abreast._members.objects import DeepMap, MemberMap, Merger, PerMember
from abreast._ops.operands import ATOMS
from abreast._split.parameters import Dealt, locate
from abreast._stacked.tensor import Stacked, marks_of
from abreast._state.modules import (
    MODULE_INTERNALS,
    TENSOR_TABLES,
    State,
    call_hooks,
    is_wrapper,
    modules_of,
    skip_flatten_parameters,
)
from abreast._state.objects import ObjectMap
from abreast._state.shadows import Shadows
from abreast._state.variables import Missing


class Stacks(NamedTuple):
    """What an ensemble holds."""

    root: nn.Module
    total: int
    #: The objects that all members share.
    shared: list[Any]
    #: The module and the name of each tensor that the original members shared, and that each now has a copy of.
    copied: Sequence[tuple[nn.Module, str]]
    #: The ids of the original members' parameters, which no call should use.
    originals: Collection[int]
    #: The shadows of the last fused call (None) and of each member's last turn, with the binding that may need them.
    shadows: dict[int | None, tuple[Shadows, weakref.ref[Any]]]
    #: For an Ensemble inside a member: a context in which `root` is as it was in the call.
    resumed: Callable[[], AbstractContextManager[None]] = nullcontext
    #: For a block of the members of an ensemble with `devices`: where what it assigns is to go.
    changes: Changes | None = None


def _own_state(module: nn.Module) -> State:
    """A module's attributes, less its tensors and children and what torch derives. A wrapper has none."""
    if is_wrapper(module):
        return {}
    compiled = ["forward", "_forward"] if _torch.is_compiled(module) else []
    left_out = {*TENSOR_TABLES, "_modules", trunks.MARK, *_torch.DERIVED_STATE, *compiled}
    return {key: value for key, value in vars(module).items() if key not in left_out}


def _shared_objects(trees: Sequence[list[nn.Module]]) -> list[Any]:
    """What the attributes of more than one member lead to. It is not copied, and stays shared."""
    inside = {id(x): x for tree in trees for m in tree for x in (m, *m._parameters.values(), *m._buffers.values())}
    seen: dict[int, Any] = {}
    shared = {id(tree[i].dynamo_ctx): tree[i].dynamo_ctx for tree in trees for i in _compiled(tree)}

    class Walk(ObjectMap):
        def _map(self, value: Any) -> Any:
            if id(value) in seen and id(value) not in inside:
                shared[id(value)] = value
            return value if id(value) in seen or id(value) in inside else super()._map(value)

    for tree in trees:
        walk = Walk(lambda value: value)
        for module in tree:
            for key, value in _own_state(module).items():
                if key not in MODULE_INTERNALS or value:
                    walk(value)
        seen.update({id(old): old for old, _ in walk.pairs()})
    return [value for value in shared.values() if not callable(value) or not hasattr(value, "__name__")]


def _compiled(tree: list[nn.Module]) -> list[int]:
    return [index for index, module in enumerate(tree) if _torch.is_compiled(module)]


def _blanks(tree: list[nn.Module], tensor: Callable[[int, str, str], Tensor]) -> list[nn.Module]:
    """New modules like `tree`, that have only children, and `tensor(module's place, table, name)` as their tensors."""
    blanks = {id(module): object.__new__(type(module)) for module in tree}
    made: dict[int, Tensor | None] = {id(None): None}
    for place, module in enumerate(tree):
        if is_wrapper(module):
            inner_state.fill_inner(blanks[id(module)], module, blanks[id(module._wrapped)])
            continue
        state = vars(blanks[id(module)])
        state["_modules"] = {name: blanks.get(id(child)) for name, child in module._modules.items()}
        for table in TENSOR_TABLES:
            for name, old in getattr(module, table).items():
                if id(old) not in made:
                    made[id(old)] = tensor(place, table, name)
            state[table] = {name: made[id(old)] for name, old in getattr(module, table).items()}
    return list(blanks.values())


def _counterparts(old: list[nn.Module], new: list[nn.Module], shared: Iterable[Any]) -> list[tuple[Any, Any]]:
    pairs: list[tuple[Any, Any]] = [*((value, value) for value in shared), *zip(old, new, strict=True)]
    for mine, theirs in zip(old, new, strict=True):
        pairs += [
            (x, getattr(theirs, table)[name]) for table in TENSOR_TABLES for name, x in getattr(mine, table).items()
        ]
    return pairs


def _like(values: Tensor, like: Tensor) -> Tensor:
    """`values`, a fresh tensor, as a parameter or a leaf if `like` is one, and with its attributes."""
    if isinstance(like, nn.Parameter):
        values = nn.Parameter(values, like.requires_grad)
    vars(values).update(marks_of(like))
    return values.requires_grad_(like.requires_grad and like.is_leaf)


def stack_leaves(tensors: list[Tensor]) -> Tensor:
    return _like(torch.stack([x.detach() for x in tensors]).contiguous(), tensors[0])


def _copy_leaf(tensor: Tensor) -> Tensor:
    return _like(tensor.detach().clone(), tensor)


class StaleHandle:
    """Takes the place of a member's handle of its own hook. Removing that would change only the original member."""

    def remove(self) -> None:
        warn_once(
            "A member removes a hook by a handle from before it was stacked, which does not reach the Ensemble: the "
            "hook stays. Register the hook after stacking, with ensemble.apply, or switch it off by an attribute.",
            category=UserWarning,
        )


class _Adopting(ObjectMap):
    def __init__(self, tree: list[nn.Module], known: list[tuple[Any, Any]], stale: StaleHandle) -> None:
        super().__init__(lambda x: x, known, copying=True, thorough=True)
        self._stale, self._tables = stale, {id(table) for module in tree for table in call_hooks(vars(module))}

    def _map(self, value: Any) -> Any:
        if isinstance(value, RemovableHandle) and id(table := value.hooks_dict_ref()) in self._tables:
            return self._stale if value.id in (table or ()) else value
        return super()._map(value)


def stack(
    members: Sequence[nn.Module], marks: Mapping[int, tuple[str, ...]] | None = None
) -> tuple[nn.Module, list[Any]]:
    """A module of the members' class that holds their stacks, and the objects that all members share.

    `marks` are a `Trunk`'s.
    """
    trees = [with_wrappers(member) for member in members]
    shared = _shared_objects(trees)
    unstacked = {place: marks[id(module)] for place, module in enumerate(trees[0]) if marks and id(module) in marks}

    def tensor(place: int, table: str, name: str) -> Tensor:
        own = [getattr(tree[place], table)[name] for tree in trees]
        return _copy_leaf(own[0]) if name in unstacked.get(place, ()) else stack_leaves(own)

    template = _blanks(trees[0], tensor)
    for place, names in unstacked.items():
        vars(template[place])[trunks.MARK] = names
    states, stale = [], StaleHandle()
    for member, tree in zip(members, trees, strict=True):
        # Closures and bound methods that refer to a member must come to refer to the template.
        adopt = _Adopting(tree, _counterparts(tree, template, shared), stale)
        boxed = inner_state.boxed_states(member)
        own_states = (_own_state(module) | boxed.get(id(module), {}) for module in modules_of(member))
        states.append([{key: adopt(value) for key, value in state.items()} for state in own_states])
    merge = Merger((id(new) for _, new in _counterparts(trees[0], template, shared)), stack_leaves)
    detach = ObjectMap(_copy_leaf, _counterparts(template, template, shared))
    for module, column in zip(template, zip(*states, strict=True), strict=False):  # The wrappers come last.
        own = {key: column[0][key] for key in column[0].keys() & {*MODULE_INTERNALS, "dynamo_ctx"}}
        for key in {key: None for state in column for key in state if key not in own}:
            value = merge([state.get(key, Missing) for state in column])
            own[key] = PerMember(map(detach, value)) if isinstance(value, PerMember) else value
        vars(module).update(own, **_merge_hooks(column, merge))
        if isinstance(module, nn.RNNBase):
            vars(module)["flatten_parameters"] = skip_flatten_parameters
    for module in template:
        _torch.rederive(module)
    return template[trees[0].index(members[0])], shared


def copied_tensors(members: Sequence[nn.Module], stacked: nn.Module) -> list[tuple[nn.Module, str]]:
    """The module of `stacked`, and the name, of each parameter or buffer that some of `members` share."""
    found = []
    for module, *own in zip(modules_of(stacked), *map(modules_of, members), strict=True):
        for table in TENSOR_TABLES:
            for name, stack in getattr(module, table).items():
                is_stacked = stack is not None and name not in trunks.shared_names(module)
                if is_stacked and len({id(getattr(each, table)[name]) for each in own}) < len(own):
                    found.append((module, name))
    return found


def ignore(*args: Any) -> None:
    """The hook of a member that has none where another has."""


def _merge_hooks(column: Sequence[State], merge: Merger) -> State:
    """Hooks are filed under numbers that differ between members, so they are compared by their order."""
    if not any(state[key] for state in column for key in _torch.CALL_HOOKS):
        return {}
    fullest = max(column, key=lambda state: sum(len(state[key]) for key in _torch.CALL_HOOKS))
    merged = {key: value for key, value in fullest.items() if key in _torch.CALL_HOOK_STATE}
    for key in _torch.CALL_HOOKS:
        hooks = [list(state[key].values()) for state in column]
        styles = [[number in state.get(f"{key}_with_kwargs", ()) for number in state[key]] for state in column]
        style = [number in fullest.get(f"{key}_with_kwargs", ()) for number in fullest[key]]
        if any(own != style[: len(own)] for own in styles):
            raise ValueError("Members have different kinds of hooks. Remove them, and register them on the Ensemble.")
        merged[key] = OrderedDict(
            (number, merge([own[place] if place < len(own) else ignore for own in hooks]))
            for place, number in enumerate(fullest[key])
        )
    return merged


def with_tensors(member: nn.Module, replace: Callable[[Tensor], Tensor]) -> nn.Module:
    """A copy that has `replace(x)` for each parameter and buffer. It shares all that does not lead to one of those."""
    old = with_wrappers(member)
    tree = _blanks(old, lambda place, table, name: replace(getattr(old[place], table)[name]))
    mapper = DeepMap(lambda x: x, _counterparts(old, tree, ()), thorough=True)
    for mine, new in zip(old, tree, strict=True):
        own = {x: getattr(mine, x) for x in ("_shared", "_copied", "_level")} if is_wrapper(mine) else _own_state(mine)
        vars(new).update({key: mapper(value) for key, value in own.items()})
    for module in tree:
        _torch.rederive(module)
    return tree[old.index(member)]


def extract(root: nn.Module, shared: list[Any], index: int, *, alone: bool = False) -> nn.Module:
    """An independent copy of member `index`. If this process makes it `alone`, another's member is on `meta`."""

    def row(stack: Tensor) -> Tensor:
        if (found := locate(stack, index)) is None and alone:
            return _like(torch.empty(stack.shape[1:], dtype=stack.dtype, device="meta"), stack)
        if isinstance(stack, Dealt) and not alone:
            return _like(stack.group.row(stack, index), stack)
        return _like(found[0].detach()[found[1]].clone(), stack)  # type: ignore[index]

    def pick(value: Any) -> Any:
        return row(value.stack) if type(value) is Stacked else _copy_leaf(value)

    def tensor(place: int, table: str, name: str) -> Tensor:
        take = _copy_leaf if name in trunks.shared_names(template[place]) else row
        return take(getattr(template[place], table)[name])

    template = with_wrappers(root)
    tree = _blanks(template, tensor)
    mapper = MemberMap(index, pick, _counterparts(template, tree, shared), copying=True, thorough=True)
    for old, new in zip(template, tree, strict=True):
        state = {key: value if type(value) in ATOMS else mapper(value) for key, value in _own_state(old).items()}
        vars(new).update({key: value for key, value in state.items() if value is not Missing})
    for module in tree:
        _torch.rederive(module)
    inner_state.make_independent(member := tree[template.index(root)])
    return member


def rebind_closures(old: nn.Module, new: nn.Module, shared: list[Any]) -> None:
    """`deepcopy` leaves functions as they are. Point those of the copy `new` that refer to `old` at `new`."""
    tree = with_wrappers(new)
    known = [*_counterparts(with_wrappers(old), tree, shared), *((module, module) for module in tree)]
    mapper = DeepMap(lambda value: value, known, thorough=True)
    for module in tree:
        vars(module).update({key: mapper(value) for key, value in _own_state(module).items()})
