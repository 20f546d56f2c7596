"""The attributes that an ensemble's shadows have during one call, and how the call's changes reach the modules."""

from __future__ import annotations

import operator
from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from abreast import _torch
from abreast._dispatch.stack import MEMBERS, runs_below
from abreast._explain.report import warn_once
from abreast._members import subsets, trunks
from abreast._members.objects import DeepMap, Merger, PerMember
from abreast._members.stacking import Stacks
from abreast._split.parameters import attributes_of
from abreast._stacked.rows import made_from
from abreast._stacked.shared import own_copies
from abreast._stacked.tensor import Stacked, cannot_resize, has_marks, marks_of, stack_or_plain, wrap
from abreast._stacked.transform import MembersTransform
from abreast._state.contents import has_changed
from abreast._state.modules import MODULE_INTERNALS, TENSOR_TABLES, State, assign, call_hooks, object_names
from abreast._state.objects import ObjectMap
from abreast._state.tree import Pair
from abreast._state.variables import Missing

#: By the id of a tensor that a module holds: that tensor, and the one that stands for it in the call.
StandIns = dict[int, tuple[Any, Any]]


class CallStates:
    """A state for each of `modules`, with stacked tensors for the stacks, and only the members at `indices`.

    `known` are objects that must not be copied. For code that backward runs, `earlier` are the parameters' stand-ins
    from the call that it belongs to.
    """

    def __init__(
        self,
        stacks: Stacks,
        modules: list[nn.Module],
        known: list[Pair],
        indices: Sequence[int] | None,
        earlier: StandIns | None,
    ) -> None:
        self._modules, self._known, self._indices, self._total = modules, known, indices, stacks.total
        self._count, self._changes = stacks.total if indices is None else len(indices), stacks.changes
        self._in_backward, self.earlier = earlier is not None, dict(earlier or {})
        self._copied = [(module, name, getattr(module, name, None)) for module, name in stacks.copied]
        self.stand_ins: StandIns = {id(None): (None, None), **self.earlier}
        #: The stacks that the stand-ins hold, and what `ObjectMap.opened` lists of the attributes.
        self.stacks: list[Tensor] = []
        self.opened: list[tuple[Any, dict[Any, Any]]] = []
        #: The hooks, and the attributes that are functions.
        self.code: list[Any] = []
        self.states = [vars(module).copy() for module in modules]
        for state in self.states:
            shared = state.get(trunks.MARK, ())
            for table in TENSOR_TABLES:
                own = state[table].items()
                state[table] = {key: x if key in shared else self._for_stack(x, key) for key, x in own} if own else {}
        self.parameters = {key: pair for key, pair in self.stand_ins.items() if isinstance(pair[0], nn.Parameter)}
        #: The `object_names` of each state.
        self.names = list(map(object_names, self.states))
        pairs = zip(self.states, self.names, strict=True)
        if with_objects := [(state, names) for state, names in pairs if names or any(call_hooks(state))]:
            self._map_objects(with_objects)

    def _for_stack(self, stack: Any, name: str) -> Any:
        if id(stack) not in self.stand_ins:
            if not stack.ndim or stack.shape[0] != self._total:
                raise RuntimeError(
                    f"The ensemble's {name!r} has shape {list(stack.shape)}, but each of its tensors must have a "
                    f"leading axis of {self._total}, one row a member. Stack the members' values."
                )
            rows = stack if self._indices is None else subsets.take(stack, self._indices)
            self.stacks.append(rows)
            stacked = _torch.as_parameter(wrap(rows)) if isinstance(stack, nn.Parameter) else wrap(rows)
            vars(stacked).update(attributes_of(stack))
            self.stand_ins[id(stack)] = stack, stacked
        return self.stand_ins[id(stack)][1]

    def _map_objects(self, states: list[tuple[State, list[str]]]) -> None:
        """Put stand-ins in the attributes that are not tensors or constants, and in the hooks."""
        objects = _Narrowed(self._for_attribute, self._known, self._indices, copying=self._indices is not None)
        hooks, self.opened = _Narrowed(self._for_attribute, self._known, self._indices), objects.opened
        for state, names in states:
            self.code += [state[name] for name in names if callable(state[name])]
            self.code += [hook for table in call_hooks(state) for hook in table.values()]
            state.update({name: objects(state[name]) for name in names})
            state.update({key: hooks(state[key]) for key in _torch.CALL_HOOKS if state[key]})
        if self._indices is not None:
            subsets.warn_of_views([stack_or_plain(x) for x, _ in self.stand_ins.values()])

    def _for_attribute(self, value: Any) -> Any:
        if type(value) is Stacked and id(value) not in self.stand_ins:
            if self._in_backward and self._count == 1 and (own := made_from.get(value.stack)) is not None:
                # A hook may differentiate by the very tensor that its member made.
                self.stand_ins[id(value)] = self.earlier[id(value)] = value, own[(self._indices or [0])[0]]
            else:
                rows = value if self._indices is None else wrap(subsets.take(value.stack, self._indices))
                self.stacks.append(rows.stack)
                self.stand_ins[id(value)] = value, rows
        return self.stand_ins.get(id(value), (None, value))[1]

    def has_same_tensors(self, attributes: list[Any]) -> bool:
        """Whether the states hold the tensors and children that they began with, and `attributes` no other stacked."""
        given = {id(stand_in) for _, stand_in in self.stand_ins.values()}
        if any(type(x) is Stacked and id(x) not in given for x in attributes):
            return False
        for module, state in zip(self._modules, self.states, strict=True):
            for key in (*TENSOR_TABLES, "_modules"):
                before = {name: self.stand_ins.get(id(x), (x, x))[1] for name, x in vars(module)[key].items()}
                if has_changed(state[key], before):
                    return False
        return True

    def write_back(self, call: MembersTransform | None, assigned: bool, unwritten: Container[int] = ()) -> None:
        """Give the modules what is in the states now. With no `call`, all but `unwritten` may have been written."""
        pairs = list(zip(self._modules, self.states, strict=True))
        is_subset = self._indices is not None and self._changes is None
        for module, state in pairs if assigned or self._indices is not None else ():
            check_layout(module, vars(module), state)
            shared = trunks.shared_names(module)
            for name, new in state["_parameters"].items():
                if name not in shared and new is not self.stand_ins[id(module._parameters[name])][1]:
                    raise cannot_resize(f"replaces {type(module).__name__}.{name}")
            for name in module._buffers.keys() & state["_buffers"].keys() if is_subset else ():
                if name not in shared:
                    subsets.check_fits(name, module._buffers[name], state["_buffers"][name])
        if self._indices is not None:
            self._write_rows(self._indices, call, unwritten)
        back = None
        for (module, state), names in zip(pairs, self.names, strict=True):
            if state["_buffers"] or module._buffers:
                self._write_buffers(module, state["_buffers"])
            if names or assigned:
                if back is None:
                    inverse = [(new, old) for old, new in self.stand_ins.values() if not self._is_rebound(old, new)]
                    back = DeepMap(partial(self._to_store, call), [*self._known, *inverse])
                self._write_attributes(module, state, back)

    def _is_rebound(self, original: Any, stand_in: Any) -> bool:
        """Whether what stood for a whole piece of a dealt tensor now holds another, as after `resize_`."""
        if self._changes is None or self._indices is None or type(stand_in) is not Stacked:
            return False
        piece, rows = subsets.within(stack_or_plain(original), self._indices)
        return rows is None and stand_in.stack is not piece

    def _write_rows(self, chosen: Sequence[int], call: MembersTransform | None, unwritten: Container[int]) -> None:
        """A subset works on copies of its rows."""
        for key, (original, stacked) in self.stand_ins.items():
            is_fixed = isinstance(original, nn.Parameter) and _torch.in_func_transform()
            if original is None or key in self.earlier or is_fixed or id(stacked.stack) in unwritten:
                continue
            stack, indices = subsets.within(stack_or_plain(original), chosen)
            if indices is None:
                continue
            if call is None:
                # Comparing waits for the device, so it is only for a transform below, which may refuse a write.
                if not (runs_below(MEMBERS) and subsets.has_rows(stack, indices, stacked.stack)):
                    subsets.put(stack, indices, stacked.stack)
            elif call.journal.was_written(stacked.stack):
                call.protect(wrap(stack))
                subsets.put(stack, indices, stacked.stack)

    def _to_store(self, call: MembersTransform | None, tensor: Tensor) -> Tensor:
        """A plain tensor that the call made is one for each member from now on, as they may come to write to it."""
        if type(tensor) is Stacked and self._indices is not None:
            subsets.warn_of_views([tensor.stack, *(x for x in self.stacks if x is not tensor.stack)])
        made = call is not None and type(tensor) is not Stacked and call.shared.root(tensor) is not None
        return wrap(own_copies(tensor, self._count)) if made else tensor

    def _write_buffers(self, module: nn.Module, buffers: dict[str, Any]) -> None:
        own, shared = module._buffers, trunks.shared_names(module)
        for name in [name for name in {**own, **buffers} if name not in shared]:  # New buffers keep their order.
            old, new = own.get(name), buffers.get(name)
            if isinstance(new, PerMember):
                raise RuntimeError(
                    f"The members' buffers {name!r} have come to differ in shape or dtype, so they cannot be stacked. "
                    "Keep the value in a plain attribute."
                )
            is_kept = self._indices is not None and new is self.stand_ins.get(id(old), (None, Missing))[1]
            if is_kept and not self._is_rebound(old, new):
                continue
            if new is not None:
                new = (new.stack if type(new) is Stacked else own_copies(new, self._count)).contiguous()
            if self._changes is not None and self._indices is not None:
                value = wrap(new) if new is not None else buffers.get(name, Missing)
                self._changes.add(module, True, name, self._indices, value)
                continue
            if self._indices is not None:
                new = subsets.replaced(name, old, self._indices, new)
            assign(own, name, new if name in buffers else Missing)

    def _write_attributes(self, module: nn.Module, state: State, back: ObjectMap) -> None:
        own = vars(module)
        for name in (own.keys() | state.keys()) - MODULE_INTERNALS:
            old, new = own.get(name, Missing), back(state.get(name, Missing))
            if self._changes is not None and self._indices is not None:
                if new is not old and self._changes.has_changed(old, new, self._indices):
                    self._changes.add(module, False, name, self._indices, new)
                    if trunks.MARK in own:
                        trunks.warn_if_carried(module, name, old, new)
                continue
            if self._indices is not None and new is not old:
                full = {id(original) for original, _ in self.stand_ins.values()}
                new = subsets.merged(old, new, self._indices, self._total, self._known, full)
            if new is not old and not self._are_same(old, new):
                assign(own, name, new)
                if trunks.MARK in own:
                    trunks.warn_if_carried(module, name, old, new)

    def _are_same(self, old: Any, new: Any) -> bool:
        """Whether each member has what it had. A compiled step would take a new object for a change."""
        if not isinstance(old, PerMember) or not isinstance(new, PerMember):
            return False
        merge = Merger((id(value) for value, _ in self._known), None)
        return not any(isinstance(merge(pair), PerMember) for pair in zip(old, new, strict=True))

    def write_marks(self) -> None:
        """Give the parameters the attributes that the call has put on their stand-ins."""
        for key, (original, stacked) in self.parameters.items():
            if has_marks(stacked) and key not in self.earlier:
                original.__dict__.update(marks_of(stacked))

    def warn_of_copies(self, was_written: Callable[[Tensor], bool]) -> None:
        """Warn if a tensor that the original members shared has changed, or is being trained."""
        for module, name, old in self._copied:
            stacked = self.stand_ins.get(id(old), (None, None))[1]
            is_written = type(stacked) is Stacked and was_written(stacked.stack)
            changed = is_written or getattr(module, name, None) is not old
            if changed or (old is not None and old.requires_grad):
                warn_once(
                    f"The members shared one {type(module).__name__}, but the Ensemble has a copy of it for each, and "
                    f"these now {'change' if changed else 'train'} apart. Keep the shared part frozen and in eval "
                    "mode, or name it in the Ensemble's shared=[...]. If each member is to have its own, pass "
                    "copy.deepcopy(member) for each.",
                    category=UserWarning,
                )
                return


class _Narrowed(ObjectMap):
    """Leaves in each `PerMember` only the members at `indices`, and makes it one value if those agree."""

    def __init__(self, function: Any, known: list[Pair], indices: Any, *, copying: bool = False) -> None:
        super().__init__(function, known, copying=copying)
        self._known, self._indices = known, indices

    def _map(self, value: Any) -> Any:
        if not isinstance(value, PerMember):
            return super()._map(value)
        own = [self(value[index]) for index in self._indices or range(len(value))]
        if not self._indices and all(map(operator.is_, own, value)):
            return value
        same = self._indices and Merger((id(x) for x, _ in self._known), None)(own)
        return PerMember(own) if not self._indices or isinstance(same, PerMember) else same


def check_layout(module: nn.Module, before: State, after: State) -> None:
    """Raise if a call has added or removed a parameter or a child."""
    mine, theirs = before["_parameters"], after["_parameters"]
    if mine.keys() != theirs.keys() or any((x is None) != (theirs[name] is None) for name, x in mine.items()):
        raise cannot_resize(f"changes which parameters {type(module).__name__} has")
    if before["_modules"] != after["_modules"]:
        raise cannot_resize(f"changes which children {type(module).__name__} has")
