"""An ensemble's members, or some of them, bound to shadows of the one module that holds their stacks."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple, cast

from torch import Tensor, nn

from abreast import _torch
from abreast._autograd.copies import recording
from abreast._dispatch.shell import memory_id
from abreast._explain.report import warn_once
from abreast._members import subsets
from abreast._members.member_hooks import HOOK_TABLES, hook_numbers, keep_hooks
from abreast._members.model_state import ModelState
from abreast._members.objects import DeepMap, Merger, PerMember, is_consumed
from abreast._members.slices import Slices
from abreast._stacked.binding import ShadowBinding
from abreast._stacked.rows import made_from
from abreast._stacked.shared import own_copies
from abreast._stacked.tensor import Stacked, cannot_resize, cannot_save, has_marks, marks_of, stack_or_plain, wrap
from abreast._stacked.transform import MembersTransform
from abreast._state.modules import MODULE_INTERNALS, TENSOR_TABLES, State, call_hooks, modules_of, object_names
from abreast._state.objects import ObjectMap
from abreast._state.overlays import without_overlays
from abreast._state.shadows import Hold, Shadows
from abreast._state.variables import Missing

#: By the id of what the module holds: that, and what a call is handed for it.
Handed = dict[int, tuple[Any, Any]]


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
    #: The shadows of the last call, and of each member's last turn, and the binding that may still need them.
    recent: dict[int | None, tuple[Shadows, weakref.ref[ShadowBinding]]]
    #: For an Ensemble inside a member: a context in which `root` is as it was in the call.
    resumed: Callable[[], AbstractContextManager[None]] = nullcontext


class Members:
    """One call's view of `stacks`, or of the members at `indices`.

    Code that backward runs has the `pinned` parameters and the `shadows` of the call that it belongs to.
    """

    def __init__(
        self,
        stacks: Stacks,
        indices: Sequence[int] | None = None,
        pinned: Handed | None = None,
        shadows: Shadows | None = None,
    ) -> None:
        self.stacks, self.total, self.indices = stacks, stacks.total, indices
        self.count = self.total if indices is None else len(indices)
        wrappers: list[nn.Module] = []
        self.modules = modules_of(stacks.root, wrappers)
        #: After a fused call that the next may take its states from, if the model is still as `_model` has noted.
        self._hold: Hold | None = None
        self._model: ModelState | None = None
        self._is_plain = indices is None and shadows is None and not wrappers
        self._pinned, self._shadows = dict(pinned or {}), shadows
        self._known = [(value, value) for value in (*stacks.shared, *self.modules, *wrappers)]

    def _states(self) -> list[State]:
        """States in which stacked tensors stand for the stacks, and everything has just these members."""
        self._handed: Handed = {id(None): (None, None), **self._pinned}
        self._lasting: list[Tensor] = []
        self._opened: list[tuple[Any, dict[Any, Any]]] = []
        self._copied = [(module, name, getattr(module, name, None)) for module, name in self.stacks.copied]
        states = [vars(module).copy() for module in self.modules]
        for state in states:
            for slot in TENSOR_TABLES:
                state[slot] = {name: self._hand(stack, name) for name, stack in state[slot].items()}
        self._parameters: Handed = {
            key: pair for key, pair in self._handed.items() if isinstance(pair[0], nn.Parameter)
        }
        self._loose = list(map(object_names, states))
        self._code: list[Any] = []
        mapper = None
        for state, loose in zip(states, self._loose, strict=True):
            if loose or any(call_hooks(state)):
                if mapper is None:
                    mapper = _Narrowed(self._narrow, self._known, self.indices, copying=self.indices is not None)
                    hooks = _Narrowed(self._narrow, self._known, self.indices)
                    self._opened = mapper.opened
                self._code += [state[key] for key in loose if callable(state[key])]
                self._code += [hook for table in call_hooks(state) for hook in table.values()]
                state.update({key: mapper(state[key]) for key in loose})
                state.update({key: hooks(state[key]) for key in _torch.CALL_HOOKS if state[key]})
        if self.indices is not None and mapper is not None:
            subsets.warn_of_views([x.stack if type(x) is Stacked else x for x, _ in self._handed.values()])
        return states

    @property
    def may_repeat(self) -> bool:
        """After a call: whether the next could use its states again. That saves a third of a small call's time."""
        return self._hold is not None

    def can_repeat(self, root: nn.Module) -> bool:
        """Before the next call, of `root`: whether it can."""
        return root is self.stacks.root and not (self._model and self._model.has_changed())

    @property
    def has_code(self) -> bool:
        """After a call: whether the members have hooks or functions among their attributes."""
        return bool(self._code)

    def _hand(self, stack: Any, name: str) -> Any:
        if id(stack) not in self._handed:
            if not stack.ndim or stack.shape[0] != self.total:
                raise RuntimeError(
                    f"The ensemble's {name!r} has shape {list(stack.shape)}, but each of its tensors must have a "
                    f"leading axis of {self.total}, one row a member. Stack the members' values."
                )
            rows = stack if self.indices is None else subsets.take(stack, self.indices)
            self._lasting.append(rows)
            handed = _torch.as_parameter(wrap(rows)) if isinstance(stack, nn.Parameter) else wrap(rows)
            vars(handed).update(vars(stack))
            self._handed[id(stack)] = stack, handed
        return self._handed[id(stack)][1]

    def _narrow(self, value: Any) -> Any:
        """What the call is handed for a tensor that it finds among the attributes."""
        if type(value) is Stacked and id(value) not in self._handed:
            if self._shadows is not None and self.count == 1 and (own := made_from.get(value.stack)) is not None:
                # A hook may differentiate by the very tensor that its member made.
                self._handed[id(value)] = self._pinned[id(value)] = value, own[(self.indices or [0])[0]]
            else:
                rows = value if self.indices is None else wrap(subsets.take(value.stack, self.indices))
                self._lasting.append(rows.stack)
                self._handed[id(value)] = value, rows
        return self._handed.get(id(value), (None, value))[1]

    def _binding(
        self, states: list[State], rows: Sequence[int] | None, parameters: Handed, fused: bool
    ) -> ShadowBinding:
        # Where it can, `self` stays the same object from call to call, as a cache that is keyed by it expects.
        key, recent = (None if fused or rows is None else rows[0]), self.stacks.recent
        reusable = self._shadows is None and (rows is None or not fused)
        shadows, user = recent.get(key, (None, None)) if reusable else (self._shadows, None)
        if shadows is None or shadows.modules != self.modules or (user is not None and user() is not None):
            shadows = Shadows(self.stacks.root)
        again = partial(_again, self.stacks, rows, parameters, shadows, fused)
        binding = ShadowBinding(shadows, states, self._loose, again, self.stacks.shared)
        if reusable:
            recent[key] = shadows, weakref.ref(binding)
        binding.code, binding.watched = self._code, self.stacks.originals or ()
        return binding

    def together(self) -> ShadowBinding:
        self._old_hooks = hook_numbers(self.modules) if self.indices is not None else set()
        hold, self._hold = self._hold, None
        states = self._states() if hold is None else cast(list[State], hold.states)
        binding = self._binding(states, self.indices, self._parameters, fused=True)
        if hold is not None:
            binding.lasting, binding.hold = self._lasting, hold
            return binding
        if self._is_plain and not any(self._loose):
            self._model = ModelState.of(self.modules, list(self._handed.values())[1:])
        binding.lasting, binding.opened, binding.is_subset = self._lasting, self._opened, self.indices is not None
        for place, (state, loose) in enumerate(zip(binding.states, self._loose, strict=True)):
            if loose and (names := [k for k in loose if isinstance(state[k], PerMember) or is_consumed(state[k])]):
                binding.hide(place, names)
        return binding

    def keep(self, binding: ShadowBinding, call: MembersTransform | None) -> None:
        """Carry what a fused call did to its states over to the module. With no `call`, all may be written."""
        wrote = call is None or (call.journal.wrote and (self._model is None or self._model.has_changed()))
        if self._model is not None and not binding.assigned and not binding.shadows.has_code:
            self._hold = binding.hold
        if binding.assigned or wrote or self.indices is not None or any(self._loose):
            self._keep(binding.states, call, binding.assigned)
        if self.indices is not None:
            for module, state in zip(self.modules, binding.states, strict=True):
                keep_hooks(module, [state], [self.indices], self.total, self._old_hooks)
        if self._model is None or self._model.has_marks():
            self._keep_marks()
        if call is not None and self._copied:
            self._warn_of_copies(lambda stack: memory_id(stack) in call.written)

    def apart(self, slices: Slices) -> Iterator[ShadowBinding]:
        """Give each member a turn with a state of its own, then make one state of them again."""
        states, old_hooks, self._model = self._states(), hook_numbers(self.modules), None
        slices.expect(self._lasting)
        turns = [self._own_binding(states, slices, index) for index in range(self.count)]
        yield from turns
        for index, own in enumerate(turns):
            self._take_new_parameters(states, own, slices, index)
        slices.write_back()
        kept = [*(value for value, _ in self._known), *(value for _, value in self._pinned.values())]
        restore, merge = slices.restorer(self._known), Merger(map(id, kept), slices.stacked)
        owners = [[index] for index in self.indices or range(self.total)]
        for place, state in enumerate(states):
            column = [own.states[place] for own in turns]
            keep_hooks(self.modules[place], column, owners, self.total, old_hooks)
            for merged, rows in [(state, column), (state["_buffers"], [own["_buffers"] for own in column])]:
                for key in {key: None for row in (merged, *rows) for key in row if key not in MODULE_INTERNALS}:
                    merged[key] = merge([restore(row.get(key, Missing)) for row in rows])
                    if merged[key] is Missing:
                        del merged[key]
        for own in turns:
            own.close()
        self._keep(states, None, assigned=True)
        self._keep_marks()
        self._warn_of_copies(lambda stack: id(stack) in slices.written)

    def _own_binding(self, states: list[State], slices: Slices, index: int) -> ShadowBinding:
        pick, hooks = slices.picker(index, self._known, state=True), slices.picker(index, self._known)
        own = []
        for shared, loose in zip(states, self._loose, strict=True):
            state = shared.copy()
            for key in (*TENSOR_TABLES, *loose):
                state[key] = pick(shared[key])
                if state[key] is Missing:
                    del state[key]
            for key in HOOK_TABLES:  # A hook that every member registers must be there once.
                state[key] = hooks(state[key]) if key in _torch.CALL_HOOKS and state[key] else state[key]
                state[key] = state[key].copy() if index else state[key]
            state["_state_dict_hooks"] = {**state["_state_dict_hooks"], "abreast": _forbid_saving}
            own.append(state)
        parameters = {key: (stack, pick(handed)) for key, (stack, handed) in self._parameters.items()}
        return self._binding(own, [index if self.indices is None else self.indices[index]], parameters, fused=False)

    def _take_new_parameters(self, states: list[State], own: ShadowBinding, slices: Slices, index: int) -> None:
        """A parameter that is replaced by one of the same shape, as some initialisers do, gives its values."""
        for shared, module, state in zip(states, self.modules, own.states, strict=True):
            _check_layout(module, shared, state)
            for name, new in state["_parameters"].items():
                if type(old := shared["_parameters"][name]) is Stacked:
                    slices.replace(old, index, new)

    def _keep_marks(self) -> None:
        for key, (original, handed) in self._parameters.items():
            if has_marks(handed) and key not in self._pinned:
                original.__dict__.update(marks_of(handed))

    def _warn_of_copies(self, was_written: Callable[[Tensor], bool]) -> None:
        for module, name, old in self._copied:
            handed = self._handed.get(id(old), (None, None))[1]
            changed = getattr(module, name, None) is not old or (type(handed) is Stacked and was_written(handed.stack))
            if changed or (old is not None and old.requires_grad):
                warn_once(
                    f"The members shared one {type(module).__name__}, but the Ensemble has a copy of it for each, and "
                    f"these now {'change' if changed else 'train'} apart. Keep the shared part frozen and in eval "
                    "mode, or keep it outside the Ensemble and pass its output in. If each member is to have its own, "
                    "pass copy.deepcopy(member) for each.",
                    category=UserWarning,
                )
                return

    def _keep(self, states: list[State], call: MembersTransform | None, assigned: bool) -> None:
        for module, state in zip(self.modules, states, strict=True):
            own = vars(module)
            _check_layout(module, own, state)
            for name, new in state["_parameters"].items():
                if new is not self._handed[id(own["_parameters"][name])][1]:
                    raise cannot_resize(f"replaces {type(module).__name__}.{name}")
        if self.indices is not None:
            for module, state in zip(self.modules, states, strict=True):
                for name in module._buffers.keys() & state["_buffers"].keys():
                    subsets.check_fits(name, module._buffers[name], state["_buffers"][name])
            for key, (original, handed) in self._handed.items():
                if original is None or key in self._pinned:
                    continue
                if isinstance(original, nn.Parameter) and _torch.in_func_transform():
                    continue
                if call is None or call.journal.was_written(handed.stack):
                    if call is not None:
                        call.protect(wrap(stack_or_plain(original)))
                    subsets.put(stack_or_plain(original), self.indices, handed.stack)
        back = None
        for module, state, loose in zip(self.modules, states, self._loose, strict=True):
            if state["_buffers"] or module._buffers:
                self._keep_buffers(module, state["_buffers"])
            if loose or assigned:
                if back is None:
                    handed = [(new, old) for old, new in self._handed.values()]
                    back = DeepMap(partial(self._lasting_form, call), [*self._known, *handed])
                self._keep_attributes(vars(module), state, back)

    def _lasting_form(self, call: MembersTransform | None, tensor: Tensor) -> Tensor:
        """A plain tensor that the call made is one for each member from now on, as they may come to write to it."""
        if type(tensor) is Stacked and self.indices is not None:
            subsets.warn_of_views([tensor.stack, *(x for x in self._lasting if x is not tensor.stack)])
        made = call is not None and type(tensor) is not Stacked and call.shared.root(tensor) is not None
        return wrap(own_copies(tensor, self.count)) if made else tensor

    def _keep_buffers(self, module: nn.Module, buffers: dict[str, Any]) -> None:
        own = module._buffers
        for name in own.keys() | buffers.keys():
            old, new = own.get(name), buffers.get(name)
            if isinstance(new, PerMember):
                raise RuntimeError(
                    f"The members' buffers {name!r} have come to differ in shape or dtype, so they cannot be stacked. "
                    "Keep the value in a plain attribute."
                )
            if self.indices is not None and new is self._handed.get(id(old), (None, Missing))[1]:
                continue
            if new is not None:
                new = (new.stack if type(new) is Stacked else own_copies(new, self.count)).contiguous()
            if self.indices is not None:
                new = subsets.replaced(name, old, self.indices, new)
            own[name] = new
            if name not in buffers:
                del own[name]

    def _keep_attributes(self, own: State, state: State, back: ObjectMap) -> None:
        for key in (own.keys() | state.keys()) - MODULE_INTERNALS:
            old, new = own.get(key, Missing), back(state.get(key, Missing))
            if self.indices is not None and new is not old:
                full = {id(original) for original, _ in self._handed.values()}
                new = subsets.merged(old, new, self.indices, self.total, self._known, full)
            if new is Missing:
                own.pop(key, None)
            else:
                own[key] = new


class _Narrowed(ObjectMap):
    """Leaves in each `PerMember` only the members at `indices`, and makes it one value if those agree."""

    def __init__(self, function: Any, known: list[tuple[Any, Any]], indices: Any, *, copying: bool = False) -> None:
        super().__init__(function, known, copying=copying)
        self._known, self._indices = known, indices

    def _map(self, value: Any) -> Any:
        if not isinstance(value, PerMember):
            return super()._map(value)
        own = [self(value[index]) for index in self._indices or range(len(value))]
        same = self._indices and Merger((id(x) for x, _ in self._known), None)(own)
        return PerMember(own) if not self._indices or isinstance(same, PerMember) else same


@contextmanager
def _again(stacks: Stacks, rows: Sequence[int] | None, pinned: Handed, shadows: Shadows, fused: bool) -> Iterator[None]:
    """See `ShadowBinding`. A checkpoint that has recomputed enough stops by an exception, which undoes nothing."""
    with stacks.resumed(), without_overlays(stacks.root):
        members = Members(stacks, rows, pinned, shadows)
        turns = iter(()) if fused else members.apart(Slices(1))
        binding = members.together() if fused else next(turns)
        before = _marks(pinned)
        try:
            with binding:
                yield
            if list(map(id, _marks(pinned))) != list(map(id, before)):
                warn_once(
                    "A hook has set an attribute of a member's parameter in backward, as Opacus does, and an "
                    "Ensemble cannot keep that. Keep the value on the module, or use ensemble.member(i).",
                    category=UserWarning,
                )
        finally:
            with recording():
                members.keep(binding, None) if fused else next(turns, None)


def _marks(handed: Handed) -> list[Any]:
    return [mark for _, tensor in handed.values() if has_marks(tensor) for mark in marks_of(tensor).values()]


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
