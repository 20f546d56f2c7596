"""One module, bound to N sets of weights. All else that it holds is shared, as in a loop over the sets."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from abreast._core import private
from abreast._core.objects import Missing, ObjectMap, has_changed, refill
from abreast._core.shadows import MACHINERY, SLOTS, Shadows, State, loose_names, modules_of
from abreast._core.tree import leaves
from abreast._stacked.binding import Binding, is_derived
from abreast._stacked.call import StackedCall
from abreast._stacked.lineage import own_copies
from abreast._stacked.objects import is_consumed
from abreast._stacked.slices import Slices
from abreast._stacked.tensor import Diverged, Stacked, wrap

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def match(module: nn.Module, weights: Mapping[str, Tensor]) -> tuple[int, dict[int, Tensor]]:
    """N, and the weights by the id of the tensor that each replaces. Raises unless they fit `module`."""
    if not isinstance(weights, Mapping) or not weights:
        raise ValueError(f"call_each needs a dict from parameter names to tensors [N, *shape], but got {weights!r}.")
    own = dict([*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)])
    found: dict[int, Tensor] = {}
    count = None
    for name, stack in weights.items():
        if name not in own:
            close = difflib.get_close_matches(str(name), own, n=1) or list(own)[:5]
            raise ValueError(f"{type(module).__name__} has no parameter or buffer {name!r}. Did you mean {close}?")
        if not isinstance(stack, Tensor):
            raise TypeError(
                f"The weights for {name!r} must be one tensor, but are a {type(stack).__name__}. Stack them."
            )
        count = len(stack) if count is None and stack.ndim > own[name].ndim else count
        if stack.shape != (count, *own[name].shape):
            expected = ", ".join(map(str, ["N" if count is None else count, *own[name].shape]))
            raise ValueError(
                f"The weights for {name!r} must have shape [{expected}], but have {list(stack.shape)}. Leave out a "
                "weight that all share: the module's own is then used."
            )
        if found.setdefault(id(own[name]), stack) is not stack:
            raise ValueError(
                f"{name!r} is tied to another of the weights, but has other values. Give only one of them."
            )
    assert count is not None
    return count, found


class Weights:
    """`stacks` maps the id of a tensor of `root` to what replaces it. Unless `lasting`, `root` is left as it was."""

    def __init__(self, root: nn.Module, count: int, stacks: dict[int, Tensor], *, lasting: bool = True) -> None:
        self.root, self.count, self.modules, self.lasting = root, count, modules_of(root), lasting
        self._stacked = {key: wrap(stack) for key, stack in stacks.items()}
        self._norms: list[nn.Module] = []
        self._known = [(module, module) for module in self.modules]

    def _bind(self, given: Mapping[int, Tensor], held: Mapping[int, Tensor], shadows: Shadows | None = None) -> Binding:
        """`held` is the `given` weights, and any copies of BatchNorm's statistics."""
        shadows, states = shadows or Shadows(self.root), [vars(module).copy() for module in self.modules]
        # Only to see what the call does to the module's lists and dicts.
        walk, loose = ObjectMap(lambda value: value, self._known), list(map(loose_names, states))
        for state, names in zip(states, loose, strict=True):
            for slot in SLOTS:
                state[slot] = {name: held.get(id(x), x) for name, x in state[slot].items()}
            if not self.lasting:
                state["_buffers"] = {name: x if x is None else x.clone() for name, x in state["_buffers"].items()}
            for name in names:
                walk(state[name])
        binding = Binding(shadows, states, loose, partial(self._again, given, shadows))
        binding.opened, binding.may_read_own = walk.opened, True
        binding.statistics = {id(x) for key, x in held.items() if key not in given}
        binding.note_code()
        return binding

    @contextmanager
    def _again(self, given: Mapping[int, Tensor], shadows: Shadows) -> Iterator[None]:
        """See `Binding`. Backward reaches the last set of weights first, so a recomputed BatchNorm counts down."""
        norms = self._norms if given is self._stacked else []
        own = self._with_statistics(given, norms)
        binding, before = self._bind(given, own, shadows), self._attributes()
        try:
            with binding:
                yield
        finally:
            for module in norms:
                _update_in_turn(module, [own[id(module._buffers[name])].stack.flip(0) for name in _STATISTICS])
            self._keep_attributes(binding, own, before)

    def _with_statistics(self, given: Mapping[int, Tensor], norms: list[nn.Module]) -> dict[int, Any]:
        statistics: list[Any] = [module._buffers[name] for module in norms for name in _STATISTICS]
        return {**given, **{id(x): wrap(own_copies(x, self.count)) for x in statistics}}

    def _attributes(self) -> list[State]:
        """Another thread may assign to the module meanwhile, so only what differs from these is the call's doing."""
        return [{**vars(module), **{slot: dict(getattr(module, slot)) for slot in SLOTS}} for module in self.modules]

    def together(self) -> Binding:
        # BatchNorm does not read its statistics while it updates them. So each member may update a copy, and the
        # updates can be put in order afterwards.
        self._norms = [
            module
            for module in self.modules
            if type(module).forward is private.BatchNorm.forward
            and module.training
            and not private.in_func_transform()
            and all(module._buffers.get(name) is not None for name in _STATISTICS)
            and not any(id(module._buffers[name]) in self._stacked for name in _STATISTICS)
        ]
        self._given = self._with_statistics(self._stacked, self._norms)
        binding, self._before = self._bind(self._stacked, self._given), self._attributes()
        for (module, state), loose in zip(binding.pairs(), binding.loose, strict=True):
            if names := [name for name in loose if is_consumed(state[name])]:
                binding.hide(module, state, names)
        binding.lasting = [tensor.stack for tensor in self._stacked.values()]
        return binding

    def keep(self, binding: Binding, call: StackedCall) -> None:
        before, self._before = self._before, []
        for value, parts in binding.opened:
            if has_changed(value, parts):
                raise Diverged(f"it changes a {type(value).__name__} of the module, which the next weights would see")
        for (module, state), own in zip(binding.pairs(), before, strict=True) if binding.assigned else ():
            for slot in SLOTS:
                for name, new in state[slot].items():
                    if new is not self._given.get(id(old := own[slot].get(name)), old):
                        raise Diverged(f"it assigns {type(module).__name__}.{name}, which the next weights would see")
            for key in state.keys() - MACHINERY:
                old, new = own.get(key, Missing), state[key]
                carried = isinstance(old, (int, float, Tensor)) and not isinstance(old, bool)
                if new is not old and not is_derived(module, key) and (carried or leaves(new)):
                    raise Diverged(f"it assigns {type(module).__name__}.{key}, which the next weights would see")
        for module in self._norms:
            _update_in_turn(module, [self._given[id(module._buffers[name])].stack for name in _STATISTICS])
        self._keep_attributes(binding, self._given, before)

    def _keep_attributes(self, binding: Binding, given: Mapping[int, Tensor], before: list[State]) -> None:
        for (module, state), old in zip(binding.pairs(), before, strict=True):
            if not (self.lasting and binding.assigned):
                break
            own = vars(module)
            for slot in SLOTS:
                for name, x in state[slot].items():
                    if x is not (was := old[slot].get(name, Missing)) and id(was) not in given:
                        own[slot][name] = x.stack[-1] if type(x) is Stacked else x
            if state["_modules"] != old["_modules"]:
                refill(own["_modules"], state["_modules"])
            for key in state.keys() - MACHINERY:
                if (x := state[key]) is not old.get(key, Missing):
                    own[key] = x.stack[-1] if type(x) is Stacked else x

    def apart(self, slices: Slices) -> Iterator[Binding]:
        slices.expect(tensor.stack for tensor in self._stacked.values())
        for index in range(self.count):
            pick = slices.picker(index)
            given = {key: pick(tensor) for key, tensor in self._stacked.items()}
            binding, before = self._bind(given, given), self._attributes()
            yield binding
            self._keep_attributes(binding, given, before)
            binding.close()
        slices.write_back()


def _update_in_turn(norm: Any, own: list[Tensor]) -> None:
    """Give BatchNorm the statistics that it would have after one member's updates had followed another's."""
    *stacks, tracked = own
    count, before = len(tracked), norm.num_batches_tracked
    calls = tracked[0] - before
    total = before + count * calls
    for name, stack in zip(_STATISTICS, stacks, strict=False):
        start = getattr(norm, name).data
        if norm.momentum is None:
            mean = (before * start + (tracked[0] * stack - before * start).sum(0)) / total.clamp(min=1)
            start.copy_(torch.where(calls > 0, mean, start))
        else:
            decay = (1 - norm.momentum) ** calls.to(stack.dtype)
            later = torch.arange(count - 1, -1, -1, device=stack.device)
            start.copy_(decay**count * start + ((decay**later).unsqueeze(1) * (stack - decay * start)).sum(0))
    before.copy_(total)
