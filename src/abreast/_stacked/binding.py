"""How a stacked call, or one member's turn, gives the modules other tensors without changing them."""

from __future__ import annotations

import sys
import threading
import traceback
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from types import MappingProxyType
from typing import Any, cast

from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from abreast import _torch
from abreast._dispatch.shell import memory_id
from abreast._dispatch.stack import MEMBERS, suspended
from abreast._explain.report import warn_once
from abreast._stacked.tensor import Stacked, diverged
from abreast._state.hooks import Hook
from abreast._state.modules import State, object_names
from abreast._state.objects import find_in
from abreast._state.overlays import without_overlays
from abreast._state.shadows import Hold, Shadows


def is_derived(module: nn.Module, name: str) -> bool:
    """Whether `name` is a weight that a hook computes before each call, as pruning and the older norms do."""
    return f"{name}_orig" in module._parameters or f"{name}_v" in module._parameters


def only_in_batch_norm(name: str, momentum: float | None, user: str) -> None:
    """The operation `name` uses the statistics of a BatchNorm that all share. Diverge unless it is their update.

    The updates are put in order afterwards, by the `momentum` that the layer had before the call.
    """
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code is _torch.BatchNorm.forward.__code__)
    if not any((norm := frame.f_locals["self"]).training and norm.momentum is momentum for frame in frames):
        raise diverged(f"{name} uses BatchNorm's statistics, which each {user} updates in its turn")


class Binding:
    """Context manager: inside it, `self.inward(module)` has the call's tensors. This base binds no module."""

    #: Whether only some of an ensemble's members run, and whether the stacks are the caller's, as call_each's are.
    is_subset = is_given = False
    #: Whether the call's code may meet `Numbers`.
    has_numbers = False
    #: The call's plain copies of the statistics of a trunk's BatchNorms.
    statistics: Collection[Tensor] = ()
    #: By the id of each such copy or its original, the layer's momentum.
    momenta: Mapping[int, float | None] = MappingProxyType({})

    def __init__(self, modules: list[nn.Module]) -> None:
        #: The real modules, the root first.
        self.modules = modules
        #: The stacks that outlive the call, and what `ObjectMap.opened` listed.
        self.stacks: list[Tensor] = []
        self.opened: list[tuple[Any, dict[Any, Any]]] = []
        #: The hooks, and the attributes that may be functions or generators.
        self.code: list[Any] = []
        #: The ids of tensors that the user's code is not expected to use.
        self.watched: Collection[int] = ()

    def on_watched(self, name: str, key: int) -> None:
        """The operation `name` is about to use the tensor that has this `key` in `watched`."""

    def warn_if_shared(self, name: str, tensor: Tensor) -> None:
        """The operation `name` is about to write to a plain tensor from before the call."""
        weights = (x for module in self.modules for x in module._parameters.values() if x is not None)
        if any(memory_id(x) == memory_id(tensor) for x in weights):
            warn_once(
                f"{name} writes to a parameter that the members share, so every member's write lands in that one copy. "
                "If each is to have its own, as after PEFT's merge_adapter, call the method on ensemble.member(i).",
                category=UserWarning,
            )

    def __enter__(self) -> None:
        self._cached = _torch.swap_parametrizations({})  # They were computed from other weights.

    def __exit__(self, *exception: object) -> None:
        _torch.swap_parametrizations(self._cached)

    def inward(self, value: Any) -> Any:
        """`value`, leading to the modules that run where it led to the real ones."""
        return value

    def outward(self, value: Any) -> Any:
        """The inverse of `inward`, once the call has ended."""
        return value

    def is_reached_from(self, value: Any) -> bool:
        """Whether code such as `value` can get at the modules that run."""
        return False

    def stacked_in(self, result: Any, *, and_attributes: bool) -> list[Any]:
        """The stacked tensors at any depth of `result`, and perhaps of the attributes of the modules that run."""
        return find_in(result, lambda x: type(x) is Stacked)

    def resumed(self) -> AbstractContextManager[None]:
        """The context for code that backward runs, such as a hook. It finds the same parameters as the call did,
        and the modules' other attributes as they are by then.
        """
        return nullcontext()

    def for_the_callers_checkpoint(self) -> AbstractContextManager[Any]:
        """A context for the call. A member's own backward pass may make a checkpoint around the call recompute."""
        return nullcontext()

    def undo(self) -> None:
        """Take back what a failed attempt has assigned."""

    def close(self) -> None:
        """The graph may keep a binding for long, so let go of all that `resumed` does not need."""
        self.stacks, self.opened, self.code, self.watched, self.statistics = [], [], [], (), ()


class ShadowBinding(Binding):
    """An ensemble's: the shadows have `states` for attributes. Whatever the call assigns lands in those.

    `again` gives a context with a new binding of the same shadows and parameters.
    """

    def __init__(
        self,
        shadows: Shadows,
        states: list[State],
        names: list[list[str]],
        again: Callable[[], AbstractContextManager[Any]],
        shared: Iterable[Any],
    ) -> None:
        super().__init__(shadows.modules)
        self.shadows, self.states, self._names, self._shared, self._again = shadows, states, names, shared, again
        #: Whether the call has assigned any attribute. Known once it has ended.
        self.assigned = False
        #: Set before entering, it is an earlier call's hold of `states`. Afterwards, it is this call's.
        self.hold: Hold | None = None
        self._hidden: list[tuple[State, _Tripwire]] = []
        self._users, self._counting = 0, threading.Lock()

    def hide(self, place: int, hidden: list[str], kinds: Callable[[Any], Sequence[Hashable]]) -> None:
        """Make reading these attributes, which members cannot share, end the fused attempt. Many are never read.

        `kinds` gives the `keys` of `Diverged` for an attribute's value.
        """
        state, self._names = self.states[place], self._names.copy()
        self._names[place] = [name for name in self._names[place] if name not in hidden]
        for name in hidden:
            value = state.pop(name)
            state[key := _Tripwire(name, type(self.modules[place]), partial(kinds, value))] = value
            self._hidden.append((state, key))

    def __enter__(self) -> None:
        super().__enter__()
        if self.hold is not None and self.hold.shadows is self.shadows:
            self.shadows.hold_again(self.hold)
        else:
            self.hold = self.shadows.hold(self.states, self._names, self._shared, self._in_backward)
        self._users += 1
        # Such code may reach a real module by a global name, or through an object that cannot be copied.
        if self.shadows.has_code:
            self.shadows.overlay().__enter__()

    def __exit__(self, *exception: object) -> None:
        if self.shadows.has_code:
            self.shadows.overlay().__exit__()
        self._users -= 1
        super().__exit__()
        self.assigned = self.shadows.release()
        for _, wrapper in self.shadows.pairs()[len(self.modules) :]:
            vars(wrapper).pop(_torch.COMPILED_CALL, None)  # It leads back to the shadow, and so would make a cycle.
        for state, key in self._hidden:
            state.setdefault(str(key), state.pop(key))

    def for_the_callers_checkpoint(self) -> AbstractContextManager[Any]:
        """The caller's code must then find the stacks in the real modules, and not what the overlay shows."""
        if not self.shadows.has_code or not (hooks := _torch.saved_tensor_hooks()):
            return nullcontext()
        (pack, unpack), root = hooks, self.shadows.overlay().root

        def unpack_outside(saved: Any) -> Any:
            with without_overlays(cast(nn.Module, root)):
                return unpack(saved)

        return saved_tensors_hooks(pack, unpack_outside)

    def inward(self, value: Any) -> Any:
        shadow = self.shadows.of(value)
        return self.shadows.inward(value) if shadow is value else shadow

    def outward(self, value: Any) -> Any:
        return self.shadows.outward(value)

    def is_reached_from(self, value: Any) -> bool:
        return self.shadows.is_reached_from(value)

    def stacked_in(self, result: Any, *, and_attributes: bool) -> list[Any]:
        attributes = [state[name] for state in self.states for name in object_names(state)] if and_attributes else ()
        skipped = set(map(id, (*self._shared, *self.shadows.all())))
        return find_in((result, attributes), lambda x: type(x) is Stacked or id(x) in skipped)

    def on_watched(self, name: str, key: int) -> None:
        if key in self.momenta:
            return only_in_batch_norm(name, self.momenta[key], "member")
        warn_once(
            f"{name} uses a parameter of one of the original members, which an Ensemble does not train. If that is "
            "not meant, the member reaches it through something that could not be copied, such as a cache or an "
            "array. Reach the layer through self, or keep it in a list.",
            category=UserWarning,
        )

    def close(self) -> None:
        super().close()
        self.states, self._hidden, self.hold = [], [], None
        self.shadows.forget()

    @contextmanager
    def resumed(self) -> Iterator[None]:
        """Autograd's threads may be inside it together."""
        with self._counting, suspended(MEMBERS):
            if not self._users:
                self._resumed = ExitStack()
                self._resumed.enter_context(self._again())
            self._users += 1
        try:
            yield
        finally:
            with self._counting, suspended(MEMBERS):
                self._users -= 1
                if not self._users:
                    self._resumed.close()

    def _in_backward(self, hook: Hook) -> Hook:
        def resumed(*args: Any) -> Any:
            with self.resumed():
                return self.shadows.adapted(hook)(*args)

        return resumed


class _Tripwire(str):
    """Takes the place of a name in a shadow's `__dict__`. It has that name's hash, so each look-up compares with it.

    A property would do the same, but needs another class than the user's.
    """

    def __new__(cls, name: str, owner: type = object, keys: Callable[[], Sequence[Hashable]] = tuple) -> _Tripwire:
        self = super().__new__(cls, name)
        vars(self).update(owner=owner.__name__, keys=keys, is_armed=True)
        return self

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        own = vars(self)
        if sys._getframe(1).f_code is nn.Module.__setattr__.__code__:  # An assignment needs no old value.
            own["is_armed"] = False
        if own["is_armed"] and str.__eq__(self, other) is True:
            reason = f"members differ in what they get from the attribute {str(self)!r} of {own['owner']}"
            raise diverged(reason, own["keys"]())
        return other is self
