"""An ensemble's members, or some of them, bound to shadows of the one module that holds their stacks."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from abreast import _torch
from abreast._autograd.copies import recording
from abreast._dispatch.shell import memory_id
from abreast._explain.report import warn_once
from abreast._members import trunks
from abreast._members.differences import Differences, kinds_of, may_ask_for_type
from abreast._members.member_hooks import hook_numbers, keep_hooks
from abreast._members.model_state import ModelState
from abreast._members.objects import PerMember, is_consumed
from abreast._members.slices import Slices
from abreast._members.stacking import Stacks
from abreast._members.states import CallStates, StandIns, check_layout
from abreast._members.statistics import SharedNorms, is_updating
from abreast._members.turn_states import TurnStates
from abreast._stacked.binding import Binding, ShadowBinding
from abreast._stacked.tensor import Stacked, has_marks, marks_of
from abreast._stacked.transform import MembersTransform
from abreast._state.contents import Closed
from abreast._state.modules import State, call_hooks, modules_of, object_names
from abreast._state.overlays import without_overlays
from abreast._state.shadows import Hold, Shadows


class CallLock(Closed):
    """Makes an ensemble's threads take turns, and guards what one call leaves for the next. Copies start empty."""

    def __init__(self) -> None:
        self.held = threading.RLock()
        #: See `Stacks`.
        self.shadows: dict[Any, Any] = {}
        self.originals = weakref.WeakValueDictionary[int, Tensor]()
        #: The members of the last call, if the next may be able to use them again.
        self.last: Members | None = None

    def __reduce__(self) -> Any:
        return CallLock, ()


class Members:
    """One call's view of `stacks`, or of the members at `indices`.

    Code that backward runs has the parameters, `earlier`, and the `shadows` of the call that it belongs to.
    """

    #: After a fused call that assigned nothing: its hold of the states, and the model that they were made from.
    _hold: Hold | None = None
    _model: ModelState | None = None
    _differences: Differences | None = None
    _norms: SharedNorms | None = None

    def __init__(
        self,
        stacks: Stacks,
        indices: Sequence[int] | None = None,
        earlier: StandIns | None = None,
        shadows: Shadows | None = None,
    ) -> None:
        self.stacks, self.total, self.indices = stacks, stacks.total, indices
        self.count = self.total if indices is None else len(indices)
        self._elsewhere = () if stacks.changes is None else stacks.changes.elsewhere
        self._wrappers: list[nn.Module] = []
        self.modules = modules_of(stacks.root, self._wrappers)
        self._earlier, self._shadows = earlier, shadows
        #: The objects that belong to all members, each paired with itself.
        self.known = [(value, value) for value in (*stacks.shared, *self.modules, *self._wrappers)]
        #: The places of the modules that have tensors with no member axis.
        self._trunk = [place for place, module in enumerate(self.modules) if trunks.shared_names(module)]
        self.known += [(x, x) for place in self._trunk for x in trunks.own_shared(self.modules[place])]

    @property
    def has_code(self) -> bool:
        """After a call: whether the members have hooks or functions among their attributes."""
        return bool(self._call.code)

    @property
    def has_numbers(self) -> bool:
        """After a fused call: whether it has seen numbers in which the members differ."""
        return self._differences is not None

    @property
    def used(self) -> list[Tensor]:
        """After a call: the stacks that it was given, each with a row for each of these members."""
        return self._call.stacks if hasattr(self, "_call") else []

    @property
    def may_repeat(self) -> bool:
        """After a call: whether the next could use its states again, and so skip making them."""
        return self._hold is not None

    def can_repeat(self, root: nn.Module) -> bool:
        """Before the next call, of `root`: whether it can."""
        return root is self.stacks.root and self._model is not None and not self._model.has_changed()

    def _start(self) -> CallStates:
        self._call, self._model = CallStates(self.stacks, self.modules, self.known, self.indices, self._earlier), None
        return self._call

    def _binding(
        self, states: list[State], rows: Sequence[int] | None, parameters: StandIns, fused: bool
    ) -> ShadowBinding:
        # Where it can, `self` stays the same object from call to call, as a cache that is keyed by it expects.
        key, recent = (None if fused or rows is None else rows[0]), self.stacks.shadows
        reusable = self._shadows is None and (rows is None or not fused)
        shadows, user = recent.get(key, (None, None)) if reusable else (self._shadows, None)
        if shadows is None or shadows.modules != self.modules or (user is not None and user() is not None):
            shadows = Shadows(self.stacks.root)
        again = partial(_again, self.stacks, rows, parameters, shadows, fused)
        binding = ShadowBinding(shadows, states, self._call.names, again, self.stacks.shared)
        if reusable:
            recent[key] = shadows, weakref.ref(binding)
        binding.code, binding.watched = self._call.code, self.stacks.originals or ()
        return binding

    def fused(self) -> ShadowBinding:
        hold, self._hold = self._hold, None
        may_repeat = hold is None and self.indices is None and self._shadows is None and not self._wrappers
        may_repeat = may_repeat and not any(map(object_names, map(vars, self.modules)))
        model = ModelState.of(self.modules) if may_repeat else None
        call = self._start() if hold is None else self._call
        binding = self._binding(call.states, self.indices, call.parameters, fused=True)
        binding.stacks, binding.opened, binding.hold = call.stacks, call.opened, hold
        if self.indices is not None:
            binding.is_subset, self._old_hooks = True, hook_numbers(self.modules)
        if self._trunk and hold is None and self._shadows is None and not _torch.is_exporting():
            self._norms = norms = SharedNorms(self.modules, call.states)
            if norms.copies:
                binding.statistics, binding.momenta, model = norms.copies, norms.momenta, None
                binding.watched = {*binding.watched, *norms.momenta}
        if any(call.names):
            self._blend_or_hide(binding)
        elif model is not None and modules_of(self.stacks.root) == self.modules:
            self._model = model
            model.watch([tensor for _, tensor in call.stand_ins.values() if tensor is not None])
        return binding

    def _blend_or_hide(self, binding: ShadowBinding) -> None:
        """Deal with the attributes that members cannot share."""
        call, unshared = self._call, {}
        for place, (state, names) in enumerate(zip(call.states, call.names, strict=True)):
            if found := [name for name in names if isinstance(state[name], PerMember) or is_consumed(state[name])]:
                unshared[place] = found
        if not unshared:
            return
        old = [state[name] for state, names in zip(call.states, call.names, strict=True) for name in names]
        differences = Differences((id(value) for value, _ in self.known), old)
        # An Ensemble inside the members has another number of them.
        skipped = [module for wrapper in self._wrappers for module in modules_of(wrapper)]
        skipped_ids = set(map(id, self.modules if may_ask_for_type(self.modules, call.code) else skipped))
        for place, names in unshared.items():
            module, state = self.modules[place], call.states[place]
            hidden = names if id(module) in skipped_ids else [x for x in names if not differences.put(module, state, x)]
            if hidden:
                binding.hide(place, hidden, partial(_kinds, differences.blend.kept))
            binding.has_numbers |= hidden != names
        binding.opened = [*binding.opened, *differences.blend.watched]
        self._differences = differences if binding.has_numbers else None

    def check(self, binding: ShadowBinding) -> None:
        """Diverge if what a fused call did to its states cannot be carried over."""
        if self._trunk and binding.assigned:
            trunks.check_unassigned(self.modules, self._call.states, binding.momenta)
        if binding.has_numbers:
            self._blended().check(self._call.states if binding.assigned else (), binding.opened)

    def _blended(self) -> Differences:
        return self._differences or Differences(id(value) for value, _ in self.known)

    def keep(self, binding: ShadowBinding, transform: MembersTransform | None) -> None:
        """Carry what a fused call did to its states over to the modules. With no `transform`, all may be written."""
        call, model = self._call, self._model
        if binding.has_numbers:
            self._blended().take_out(call.states, map(object_names, call.states) if binding.assigned else call.names)
        wrote = transform is None or (transform.journal.wrote and (model is None or model.has_changed()))
        if model is not None and not binding.assigned and not binding.shadows.has_code:
            self._hold = binding.hold
        if binding.assigned or wrote or self.indices is not None or any(call.names):
            call.write_back(transform, binding.assigned)
        if binding.statistics and self._norms is not None:
            self._norms.keep(self.count)
        if self.indices is not None:
            for module, state in zip(self.modules, call.states, strict=True):
                keep_hooks(module, [state], [self.indices], self.total, self._old_hooks, self._elsewhere)
        if model is None or model.has_marks():
            call.write_marks()
        if transform is not None and self.stacks.copied:
            call.warn_of_copies(lambda stack: memory_id(stack) in transform.written)

    def may_part(self) -> bool:
        """Whether subsets can stand for these members. Their rows are copies."""
        if self._shadows is not None or any(is_updating(self.modules[place]) for place in self._trunk):
            return False
        stacks = CallStates(self.stacks, self.modules, self.known, None, None).stacks
        memories = [memory_id(stack) for stack in stacks if stack.numel()]
        return len(set(memories)) == len(memories)

    def has_hooks(self) -> bool:
        return bool(hook_numbers(self.modules))

    def part(self, places: Sequence[int]) -> Members:
        """Some of these members."""
        return Members(self.stacks, [place if self.indices is None else self.indices[place] for place in places])

    def drop_new_hooks(self) -> bool:
        """After a part's attempt: remove the hooks that it has registered, and say whether there were any."""
        tables = [table for state in (*map(vars, self.modules), *self._call.states) for table in call_hooks(state)]
        new = [(table, number) for table in tables for number in table if number not in self._old_hooks]
        for table, number in new:
            table.pop(number, None)
        return bool(new)

    def keeps_only_values(self, binding: Binding) -> bool:
        """After a part's attempt: whether it has replaced no tensor, and has kept none that it made."""
        return self._call.has_same_tensors(binding.stacked_in(None, and_attributes=True))

    def turns(self, slices: Slices) -> Iterator[ShadowBinding]:
        """Give each member a turn with states of its own, then make one state of them again for each module."""
        call, old_hooks = self._start(), hook_numbers(self.modules)
        slices.expect(call.stacks)
        maker = TurnStates(call, self.known, slices)
        owners = [[row] for row in self.indices or range(self.total)]
        turns = [self._binding(maker.of(i), rows, maker.parameters(i), fused=False) for i, rows in enumerate(owners)]
        for turn, following in zip(turns, [*turns[1:], None], strict=True):
            yield turn
            maker.after(turn.states)
            for place in self._trunk:
                trunks.pass_on(self.modules[place], turn.states[place], following.states[place] if following else None)
        assigned = any(turn.assigned for turn in turns)
        for index, turn in enumerate(turns) if assigned else ():
            self._take_new_parameters(turn, slices, index)
        slices.write_back()
        for module, *column in zip(self.modules, *(turn.states for turn in turns), strict=True):
            keep_hooks(module, column, owners, self.total, old_hooks, self._elsewhere)
        if assigned or any(call.names):
            maker.merge(self.modules, [turn.states for turn in turns], assigned)
        for turn in turns:
            turn.close()
        call.write_back(None, assigned, unwritten=slices.unwritten)
        call.write_marks()
        call.warn_of_copies(lambda stack: id(stack) in slices.written)

    def _take_new_parameters(self, turn: ShadowBinding, slices: Slices, index: int) -> None:
        """A parameter that is replaced by one of the same shape, as some initialisers do, gives its values."""
        for shared, module, state in zip(self._call.states, self.modules, turn.states, strict=True):
            check_layout(module, shared, state)
            for name, new in state["_parameters"].items():
                if type(old := shared["_parameters"][name]) is Stacked:
                    slices.replace(old, index, new)


def _kinds(kept: set[int], value: Any) -> list[int]:
    return kinds_of(value, kept) if isinstance(value, PerMember) else []


@contextmanager
def _again(
    stacks: Stacks, rows: Sequence[int] | None, earlier: StandIns, shadows: Shadows, fused: bool
) -> Iterator[None]:
    """See `ShadowBinding`. A checkpoint that has recomputed enough stops by an exception, which undoes nothing."""
    with stacks.resumed(), without_overlays(stacks.root):
        members = Members(stacks, rows, earlier, shadows)
        turns = iter(()) if fused else members.turns(Slices(1))
        binding = members.fused() if fused else next(turns)
        before = _marks(earlier)
        try:
            with binding:
                yield
            if list(map(id, _marks(earlier))) != list(map(id, before)):
                warn_once(
                    "A hook has set an attribute of a member's parameter in backward, as Opacus does, and an "
                    "Ensemble cannot keep that. Keep the value on the module, or use ensemble.member(i).",
                    category=UserWarning,
                )
        finally:
            with recording():
                members.keep(binding, None) if fused else next(turns, None)


def _marks(stand_ins: StandIns) -> list[Any]:
    return [mark for _, tensor in stand_ins.values() if has_marks(tensor) for mark in marks_of(tensor).values()]
