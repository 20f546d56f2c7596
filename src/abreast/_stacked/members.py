"""An ensemble's members, or some of them, bound to the one module that holds their stacks."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

from torch import nn

from abreast._core import private
from abreast._core.copies import recording
from abreast._core.objects import Missing, ObjectMap, is_constant
from abreast._stacked import subsets
from abreast._stacked.binding import MACHINERY, SLOTS, Binding, State, modules_of
from abreast._stacked.call import StackedCall
from abreast._stacked.lineage import own_copies
from abreast._stacked.objects import Merger, PerMember, is_consumed
from abreast._stacked.slices import Slices
from abreast._stacked.tensor import Stacked, cannot_resize, cannot_save, marks_of, wrap

_HOOK_TABLES = [key for key in private.MODULE_STATE if "hooks" in key]
_call_hooks = operator.itemgetter(*private.CALL_HOOKS)


class Members:
    """One call's view of `root`, which holds `total` members. `shared` are the objects that all of them share."""

    def __init__(self, root: nn.Module, total: int, shared: list[Any], indices: Sequence[int] | None = None) -> None:
        self.total, self.indices = total, indices
        self.count = total if indices is None else len(indices)
        self.modules = modules_of(root)
        self._known = [(value, value) for value in (*shared, *self.modules)]

    def bind(self) -> Binding:
        """States in which stacked tensors stand for the stacks, and everything has just these members."""
        # By id: what the module holds, and what the call is handed for it.
        self._handed: dict[int, tuple[Any, Any]] = {id(None): (None, None)}
        self._loose: list[list[str]] = []
        binding = Binding([(module, vars(module).copy()) for module in self.modules])
        self._lasting = binding.lasting
        self._tables: list[State] = []
        for _, state in binding.states:
            parameters, buffers = state["_parameters"].copy(), state["_buffers"].copy()
            for name, stack in parameters.items():
                parameters[name] = self._hand(stack, name)
            for name, stack in buffers.items():
                buffers[name] = self._hand(stack, name)
            state.update(_parameters=parameters, _buffers=buffers, _modules=state["_modules"].copy())
            self._tables += (state, parameters, buffers, state["_modules"])
        mapper = None
        for _, state in binding.states:
            loose = [key for key, value in state.items() if key not in MACHINERY and not is_constant(value)]
            if loose or any(_call_hooks(state)):
                if mapper is None:
                    self._mapper = mapper = ObjectMap(self._narrow, self._known, copying=self.indices is not None)
                    hooks = ObjectMap(self._narrow, self._known)
                    binding.opened = mapper.opened
                state.update({key: mapper(state[key]) for key in loose})
                state.update({key: hooks(state[key]) for key in private.CALL_HOOKS if state[key]})
            self._loose.append(loose)
        self._before = self._contents()
        return binding

    def _contents(self) -> list[Any]:
        return list(chain.from_iterable(map(dict.values, self._tables)))

    def _hand(self, stack: Any, name: str) -> Any:
        if id(stack) not in self._handed:
            if not stack.ndim or stack.shape[0] != self.total:
                raise RuntimeError(
                    f"The ensemble's {name!r} has shape {list(stack.shape)}, but each of its tensors must have a "
                    f"leading axis of {self.total}, one row a member. Stack the members' values."
                )
            rows = stack
            if self.indices is not None:
                with recording():
                    rows = subsets.take(stack, self.indices)
            self._lasting.append(rows)
            handed = private.as_parameter(wrap(rows)) if type(stack) is nn.Parameter else wrap(rows)
            vars(handed).update(vars(stack))
            self._tables.append(vars(handed))
            self._handed[id(stack)] = stack, handed
        return self._handed[id(stack)][1]

    def _narrow(self, value: Any) -> Any:
        """What the call is handed for a tensor or a `PerMember` that it finds among the attributes."""
        if isinstance(value, PerMember):
            own = [self._mapper(value[index]) for index in self.indices or range(self.total)]
            same = self.indices and Merger((id(x) for x, _ in self._known), None)(own)
            return PerMember(own) if not self.indices or isinstance(same, PerMember) else same
        if type(value) is Stacked and id(value) not in self._handed:
            rows = value if self.indices is None else wrap(subsets.take(value.stack, self.indices))
            self._lasting.append(rows.stack)
            self._handed[id(value)] = value, rows
        return self._handed.get(id(value), (None, value))[1]

    def together(self) -> Binding:
        binding = self.bind()
        for (module, state), loose in zip(binding.states, self._loose, strict=True):
            if loose and (names := [k for k in loose if isinstance(state[k], PerMember) or is_consumed(state[k])]):
                binding.hide(module, state, names)
        return binding

    def apart(self, slices: Slices, turn: Callable[[int, Binding], None]) -> None:
        """Give each member a turn with a state of its own, then make one state of them again."""
        binding = self.bind()
        turns = [self._own_binding(binding, slices, index) for index in range(self.count)]
        for index, own in enumerate(turns):
            turn(index, own)
        for index, own in enumerate(turns):
            self._take_new_parameters(binding, own, slices, index)
        slices.write_back()
        restore, merge = slices.restorer(self._known), Merger(id(value) for value, _ in self._known)
        for place, (_, state) in enumerate(binding.states):
            column = [own.states[place][1] for own in turns]
            for merged, rows in [(state, column), (state["_buffers"], [own["_buffers"] for own in column])]:
                for key in {key: None for row in (merged, *rows) for key in row if key not in MACHINERY}:
                    merged[key] = merge([restore(row.get(key, Missing)) for row in rows])
                    if merged[key] is Missing:
                        del merged[key]
        self.keep(binding, None)

    def _own_binding(self, binding: Binding, slices: Slices, index: int) -> Binding:
        pick, hooks = slices.picker(index, self._known, state=True), slices.picker(index, self._known)
        states = []
        for (module, shared), loose in zip(binding.states, self._loose, strict=True):
            state = {**shared, "_modules": shared["_modules"].copy()}
            for key in (*SLOTS, *loose):
                state[key] = pick(shared[key])
                if state[key] is Missing:
                    del state[key]
            for key in _HOOK_TABLES:  # A hook that every member registers must be there once.
                state[key] = hooks(state[key]) if key in private.CALL_HOOKS and state[key] else state[key]
                state[key] = state[key].copy() if index else state[key]
            state["_state_dict_hooks"] = {**state["_state_dict_hooks"], "abreast": _forbid_saving}
            states.append((module, state))
        return Binding(states)

    def _take_new_parameters(self, binding: Binding, own: Binding, slices: Slices, index: int) -> None:
        """A parameter that is replaced by one of the same shape, as some initialisers do, gives its values."""
        for (_, shared), (module, state) in zip(binding.states, own.states, strict=True):
            _check_layout(module, shared, state)
            for name, new in state["_parameters"].items():
                if new is not None:
                    slices.replace(shared["_parameters"][name], index, new)

    def keep(self, binding: Binding, call: StackedCall | None) -> None:
        """Carry what a call did to the bound states over to the module."""
        binding.reveal()
        now = self._contents()
        assigned = len(now) != len(self._before) or not all(map(operator.is_, now, self._before))
        if not (assigned or any(self._loose) or self.indices is not None or call is None or call.journal.wrote):
            return
        for module, state in binding.states:
            own = vars(module)
            _check_layout(module, own, state)
            for name, new in state["_parameters"].items():
                if new is not self._handed[id(own["_parameters"][name])][1]:
                    raise cannot_resize(f"replaces {type(module).__name__}.{name}")
        for original, handed in self._handed.values():
            if type(original) is nn.Parameter:
                vars(original).update(marks_of(handed))
        if self.indices is not None:
            for original, handed in self._handed.values():
                if original is None or (type(original) is nn.Parameter and private.in_func_transform()):
                    continue
                if call is None or call.journal.was_written(handed.stack):
                    subsets.put(original.stack if type(original) is Stacked else original, self.indices, handed.stack)
        self._back: ObjectMap | None = None
        for (module, state), loose in zip(binding.states, self._loose, strict=True):
            if state["_buffers"] or module._buffers:
                self._keep_buffers(module, state["_buffers"])
            if loose or assigned:
                self._keep_attributes(vars(module), state, call)

    def _keep_buffers(self, module: nn.Module, buffers: dict[str, Any]) -> None:
        own = module._buffers
        for name in own.keys() | buffers.keys():
            old, new = own.get(name), buffers.get(name)
            if isinstance(new, PerMember):
                raise RuntimeError(
                    f"The members' buffers {name!r} have come to differ in shape or dtype, so they cannot be stacked. "
                    "Keep the value in a plain attribute."
                )
            if self.indices is not None and new is self._handed[id(old)][1]:
                continue
            if new is not None:
                new = (new.stack if type(new) is Stacked else own_copies(new, self.count)).contiguous()
            if self.indices is not None:
                new = subsets.replaced(name, old, self.indices, new)
            own[name] = new
            if name not in buffers:
                del own[name]

    def _keep_attributes(self, own: State, state: State, call: StackedCall | None) -> None:
        if self._back is None:

            def lasting(value: Any) -> Any:
                if isinstance(value, PerMember):
                    return PerMember(map(back, value))
                made = call is not None and type(value) is not Stacked and call.lineage.root(value) is not None
                return wrap(own_copies(value, self.count)) if made else value

            handed = [(new, old) for old, new in self._handed.values()]
            self._back = back = ObjectMap(lasting, [*self._known, *handed])
        for key in (own.keys() | state.keys()) - MACHINERY:
            old, new = own.get(key, Missing), self._back(state.get(key, Missing))
            if self.indices is not None and new is not old:
                full = {id(original) for original, _ in self._handed.values()}
                new = subsets.merged(old, new, self.indices, self.total, self._known, full)
            own[key] = new
            if new is Missing:
                del own[key]


def _forbid_saving(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """A state dict hook for a member's turn, in which each member would save over the one before."""

    def refuse(protocol: Any) -> None:
        raise cannot_save()

    for name in module._parameters:
        if (tensor := state.get(prefix + name)) is not None:
            vars(tensor)["__reduce_ex__"] = refuse


def _check_layout(module: nn.Module, before: State, after: State) -> None:
    mine, theirs = before["_parameters"], after["_parameters"]
    if mine.keys() != theirs.keys() or any((x is None) != (theirs[name] is None) for name, x in mine.items()):
        raise cannot_resize(f"changes which parameters {type(module).__name__} has")
    if before["_modules"] != after["_modules"]:
        raise cannot_resize(f"changes which children {type(module).__name__} has")
