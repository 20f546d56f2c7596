"""The shadows on which a stacked call, or one member's turn, runs."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from abreast._core import private
from abreast._core.call import suspended
from abreast._core.hooks import Hook
from abreast._core.shadows import SLOTS, Shadows, State
from abreast._core.shadows import keep_weights_apart as keep_weights_apart  # Released pickles name it here.
from abreast._stacked.tensor import Diverged, diverged


def is_derived(module: nn.Module, name: str) -> bool:
    """Whether `name` is a weight that a hook computes before each call, as pruning and the older norms do."""
    return f"{name}_orig" in module._parameters or f"{name}_v" in module._parameters


class Binding:
    """Context manager: inside it, the shadows have `states` for attributes, one for each module.

    Whatever the call assigns lands in these states, to be kept or dropped afterwards. The graph may keep a binding
    for long, so `close` lets go of them.

    Args:
        again: Gives the context in which code that backward runs, such as a hook, finds the same shadows with the
            same parameters, and with the module's other attributes as they are by then.
    """

    def __init__(
        self,
        shadows: Shadows,
        states: list[State],
        loose: list[list[str]],
        again: Callable[[], AbstractContextManager[Any]],
        sealed: Iterable[Any] = (),
    ) -> None:
        self.shadows, self.states, self.loose, self._sealed, self._again = shadows, states, loose, sealed, again
        #: The stacks that outlive the call, and what `ObjectMap.opened` listed.
        self.lasting: list[Tensor] = []
        self.opened: list[tuple[Any, dict[Any, Any]]] = []
        self.has_code = self.is_subset = False
        #: What the call holds in place of the module's own tensors, by their ids. See `bypass`.
        self.replaced: dict[int, Tensor] = {}
        #: Whether the module's own tensors mean something inside the call, as the weights that call_each replaces do.
        self.may_read_own = False
        #: The ids of the copies that call_each makes of BatchNorm's statistics. Only the layer may use them.
        self.statistics: set[int] = set()
        #: Whether the call has assigned any attribute. Known once it has ended.
        self.assigned = False
        self._hidden: list[tuple[State, _Tripwire]] = []
        self._users, self._counting, self._resumed = 0, threading.Lock(), ExitStack()

    def pairs(self) -> Iterator[tuple[nn.Module, State]]:
        """Each real module, and its shadow's state."""
        return zip(self.shadows.modules, self.states, strict=True)

    def note_code(self) -> None:
        """Say that the model has functions or hooks besides its methods, which may reach the real module."""
        self.has_code = True
        for module, state in self.pairs():
            for slot in SLOTS:
                own = getattr(module, slot)
                self.replaced.update({id(own[name]): x for name, x in state[slot].items() if x is not own[name]})

    def hide(self, module: nn.Module, state: State, names: list[str]) -> None:
        """Make reading these attributes, which members cannot share, end the fused attempt. Many are never read."""
        for name in names:
            state[key := _Tripwire(name, type(module))] = state.pop(name)
            self._hidden.append((state, key))
        self.loose = [
            [name for name in own if name not in names] if state is each else own
            for each, own in zip(self.states, self.loose, strict=True)
        ]

    def refuse_old_backward_hooks(self) -> None:
        """`register_backward_hook` hangs its hook on whichever node comes last, which would have all members."""
        if self.has_code and any(map(private.has_old_backward_hooks, self.shadows.modules)):
            raise Diverged("a module has a backward hook, which must see one member's gradients")

    def __enter__(self) -> Binding:
        self._cached = private.swap_parametrizations({})  # They were computed from other weights.
        self.shadows.hold(self.states, self.loose, self._sealed, self._in_backward)
        self._users += 1
        return self

    def __exit__(self, *exception: object) -> None:
        self._users -= 1
        private.swap_parametrizations(self._cached)
        self.assigned = self.shadows.release()
        for state, key in self._hidden:
            state.setdefault(str(key), state.pop(key))

    def close(self) -> None:
        self.states, self.lasting, self.opened, self.replaced, self._hidden = [], [], [], {}, []
        self.statistics = set()
        self.shadows.forget()

    @contextmanager
    def resumed(self) -> Iterator[None]:
        """The context for code that backward runs. Autograd's threads may be inside it together."""
        with self._counting, suspended():
            if not self._users:
                self._resumed.enter_context(self._again())
            self._users += 1
        try:
            yield
        finally:
            with self._counting, suspended():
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

    def __new__(cls, name: str, owner: type = object) -> _Tripwire:
        self = super().__new__(cls, name)
        vars(self).update(owner=owner.__name__, is_armed=True)
        return self

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        own = vars(self)
        if sys._getframe(1).f_code is nn.Module.__setattr__.__code__:  # An assignment needs no old value.
            own["is_armed"] = False
        if own["is_armed"] and str.__eq__(self, other) is True:
            raise diverged(f"members differ in what they get from the attribute {str(self)!r} of {own['owner']}")
        return other is self
