"""`shared=`: the parameters and buffers of which an ensemble has one copy, with no member axis.

A fused call uses them as plain tensors, so what depends on nothing else is computed once. In a loop, each member's
turn gets the very same tensor. Either way the result is that of a loop over members that hold the very same trunk.
"""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from abreast import _torch
from abreast._explain.report import warn_once
from abreast._stacked.binding import is_derived
from abreast._stacked.overlaps import same_values
from abreast._stacked.tensor import Diverged, cannot_resize
from abreast._state.modules import TENSOR_TABLES, State, assign, is_wrapper, modules_of
from abreast._state.variables import Missing

#: The attribute in which a module of a trunk lists its shared tensors. Names outlast loading, copying and `to`.
MARK = "_abreast_unstacked"


def shared_names(module: nn.Module) -> tuple[str, ...]:
    """The names of the module's own parameters and buffers that have no member axis."""
    return vars(module).get(MARK, ())


def own_shared(module: nn.Module) -> list[Tensor]:
    """The tensors of those names."""
    tables = _torch.own_tensors(module) if (names := shared_names(module)) else ()
    return [x for table in tables for name, x in table.items() if name in names and x is not None]


def _slots(root: nn.Module) -> Iterator[tuple[str, nn.Module, str, Any]]:
    """The full name, the module, the name there and the value of each parameter and buffer, by every path."""
    for path, module in root.named_modules(remove_duplicate=False):
        for table in TENSOR_TABLES:
            yield from ((f"{path}.{name}".lstrip("."), module, name, x) for name, x in getattr(module, table).items())


def shared_tensors(root: nn.Module) -> dict[str, Tensor]:
    """By their full names, the tensors under an ensemble's module `root` that have no member axis."""
    return {full: x for full, module, name, x in _slots(root) if x is not None and name in shared_names(module)}


class Trunk:
    """What the argument `shared` chooses among the tensors of `members`."""

    def __init__(self, members: Sequence[nn.Module], shared: Iterable[str] | str) -> None:
        self._members, first = members, members[0]
        slots, modules = list(_slots(first)), dict(first.named_modules(remove_duplicate=False))
        if shared == "frozen":
            given = self._frozen(modules)
        else:
            given = _checked(shared, [*modules, *(full for full, *_ in slots)], type(first).__name__)

        def is_chosen(name: str) -> bool:
            return "" in given or any(name[:end] in given for end in range(len(name) + 1) if name[end : end + 1] in ".")

        chosen = {(id(module), name) if x is None else id(x) for full, module, name, x in slots if is_chosen(full)}
        slots = [slot for slot in slots if id(slot[3]) in chosen or (id(slot[1]), slot[2]) in chosen]
        #: The full names of the tensors. One that is tied to a chosen one is among them.
        self.names = {full for full, *_ in slots}
        #: By the id of each of the first member's modules in the trunk, what `shared_names` is to give.
        self.marks: dict[int, tuple[str, ...]] = {id(module): () for path, module in modules.items() if is_chosen(path)}
        for _, module, name, _ in slots:
            self.marks[id(module)] = tuple(dict.fromkeys([*self.marks.get(id(module), ()), name]))
        for path, module in modules.items():
            if is_wrapper(module) and any(id(inner) in self.marks for inner in module.modules()):
                raise ValueError(
                    f"The members cannot share {path!r}, or a part of it, since it is an Ensemble itself. Keep it "
                    "outside the members and pass its output in, or leave it out of shared."
                )

    def _frozen(self, modules: dict[str, nn.Module]) -> set[str]:
        """Other buffers may be a member's own state, such as the mean of its observations, though they start alike."""
        first = self._members[0]
        names = {name for name, x in first.named_parameters() if not x.requires_grad}
        if not names:
            raise ValueError(
                f'shared="frozen" finds no frozen parameter in {type(first).__name__}. Call requires_grad_(False) on '
                "the trunk before stacking, or give its name, as in shared=['trunk']."
            )
        names |= {path for path, module in modules.items() if {x.requires_grad for x in module.parameters()} == {False}}
        buffers = [dict(member.named_buffers()) for member in self._members]
        is_one = [name for name, x in buffers[0].items() if all(own.get(name) is x for own in buffers)]
        return names.union(is_one if len(buffers) > 1 else ())

    def check_alike(self) -> None:
        """Raise unless all members, which have one architecture, have the same values."""
        first = {full: x for full, *_, x in _slots(self._members[0])}
        for index, member in enumerate(self._members[1:], 1):
            for full, *_, x in _slots(member):
                if full in self.names and x is not first[full] and not x.is_meta and not same_values(x, first[full]):
                    raise ValueError(
                        f"The members are to share {full!r}, but members 0 and {index} have different values for it. "
                        "Give all members the same trunk, or list in shared only what is the same."
                    )


def _checked(shared: Any, known: list[str], owner: str) -> set[str]:
    names = None if isinstance(shared, (str, nn.Module, Tensor)) or not isinstance(shared, Iterable) else list(shared)
    if names is None or not all(isinstance(name, str) for name in names):
        example = [shared] if isinstance(shared, str) else ["trunk"]
        found = repr(shared) if isinstance(shared, str) else f"a {type(shared).__name__}"
        found += "" if names is None else " of other things"
        raise TypeError(f'shared takes a list of names or "frozen", but got {found}. Write shared={example}.')
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=3) or [each for each in known if each][:5]
            raise ValueError(f"{owner} has no module, parameter or buffer {name!r} to share. Did you mean {close}?")
    return set(names)


def check_unassigned(modules: Sequence[nn.Module], states: Sequence[State], copies: Collection[int]) -> None:
    """After a fused call: diverge if it has put another tensor in a shared one's place, but for one of `copies`."""
    for module, state in zip(modules, states, strict=True):
        for name in shared_names(module):
            table = "_parameters" if name in module._parameters else "_buffers"
            new = state[table].get(name, Missing)
            if new is not getattr(module, table).get(name, Missing) and id(new) not in copies:
                raise Diverged(f"it assigns the shared {type(module).__name__}.{name}, which the next member would see")


def pass_on(module: nn.Module, state: State, following: State | None) -> None:
    """After a member's turn with `state`: let the module and the next member see what it has assigned."""
    for name in shared_names(module):
        if name not in module._parameters:
            for buffers in (module._buffers, *([following["_buffers"]] if following else ())):
                assign(buffers, name, state["_buffers"].get(name, Missing))
        elif (new := state["_parameters"].get(name)) is not (old := module._parameters[name]):
            if old is None or new is None or (new.shape, new.dtype) != (old.shape, old.dtype):
                raise cannot_resize(f"changes the shared {type(module).__name__}.{name}")
            old.data = new.data


def warn_if_carried(module: nn.Module, name: str, old: Any, new: Any) -> None:
    """A call has changed an attribute. In one trunk that all members hold, each would see the last one's change."""
    is_state = isinstance(old, Tensor) or (type(old) in (int, float) and (type(new) is not type(old) or new != old))
    inside = modules_of(module) if is_state and not is_derived(module, name) else ()
    if inside and all(MARK in vars(each) and set(each._parameters) <= set(shared_names(each)) for each in inside):
        warn_once(
            f"The shared {type(module).__name__} changes its attribute {name!r} in a call. Only parameters and buffers "
            "are shared, so no member sees another's change. If it should, keep the value in a buffer.",
            category=UserWarning,
        )


def drop_member_axis(root: nn.Module, count: int, state: dict[str, Any], prefix: str) -> None:
    """Let a checkpoint that has a trunk for each of `count` members load, if those are the same."""
    found = {}
    for name, tensor in shared_tensors(root).items():
        if isinstance(rows := state.get(prefix + name), Tensor) and rows.shape == (count, *tensor.shape):
            if not rows.is_meta and not same_values(rows, rows[0].expand_as(rows)):
                raise RuntimeError(
                    f"The members share {name!r}, but in the checkpoint they have different values for it. Load it "
                    "into an Ensemble that does not share it."
                )
            found[prefix + name] = rows[0].clone()
    state.update(found)
