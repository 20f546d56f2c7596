"""Lending modules other attributes for the length of a call."""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor, nn

from abreast._core import private
from abreast._stacked.tensor import diverged

State = dict[str, Any]

#: Attributes that are nn.Module's machinery, and not the model's own values.
MACHINERY = private.MODULE_STATE | private.DERIVED_STATE
SLOTS = ("_parameters", "_buffers")


def modules_of(root: nn.Module) -> list[nn.Module]:
    """Each module of the tree once, with abreast's wrappers replaced by what they wrap."""
    found, seen = [root], {id(root)}
    for index, module in enumerate(found):
        while "_modules" not in vars(module):
            module = found[index] = vars(module)["_wrapped"]
        for child in module._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def is_derived(module: nn.Module, name: str) -> bool:
    """Whether `name` is a weight that a hook computes before each call, as pruning and the older norms do."""
    return f"{name}_orig" in module._parameters or f"{name}_v" in module._parameters


def keep_weights_apart() -> None:
    """Takes the place of an RNN's `flatten_parameters`, which would hand cuDNN weights that it cannot own."""


class Binding:
    """Context manager, which may be entered again: inside it, `vars(module)` is the state that is paired with it.

    Whatever the call assigns lands in these states, to be kept or dropped afterwards.
    """

    def __init__(self, states: list[tuple[nn.Module, State]]) -> None:
        self.states = states
        #: The stacks that outlive the call, and what `ObjectMap.opened` listed.
        self.lasting: list[Tensor] = []
        self.opened: list[tuple[Any, dict[Any, Any]]] = []
        self._guards: list[tuple[nn.Module, type, type]] = []
        self._hidden: list[tuple[State, str, Any]] = []
        self._outer: list[list[State]] = []
        self._cached: list[dict[Any, Any]] = []

    def hide(self, module: nn.Module, state: State, names: list[str]) -> None:
        """Make reading these attributes, which members cannot share, end the fused attempt. Many are never read."""
        self._hidden += [(state, name, state.pop(name)) for name in names]
        own: type = type(module)
        self._guards.append((module, own, _guarded(own, tuple(sorted(names)))))

    def reveal(self) -> None:
        """Put back the hidden attributes that the call has not assigned."""
        for state, name, value in self._hidden:
            state.setdefault(name, value)

    def __enter__(self) -> None:
        self._cached.append(private.swap_parametrizations({}))  # They were computed from other weights.
        self._outer.append([vars(module) for module, _ in self.states])
        for module, state in self.states:
            object.__setattr__(module, "__dict__", state)
        for module, _, guarded in self._guards:
            object.__setattr__(module, "__class__", guarded)

    def __exit__(self, *exception: object) -> None:
        private.swap_parametrizations(self._cached.pop())
        for (module, _), state in zip(self.states, self._outer.pop(), strict=True):
            object.__setattr__(module, "__dict__", state)
        for module, own, _ in () if self._outer else self._guards:
            object.__setattr__(module, "__class__", own)


class _Differs:
    """Has no `__set__`, so that an assignment overrides it."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, module: Any, owner: type) -> Any:
        if module is None:
            return getattr(owner.__mro__[1], self.name)
        raise diverged(f"members differ in what they get from the attribute {self.name!r} of {owner.__name__}")


@functools.lru_cache(maxsize=256)
def _guarded(own: type, names: tuple[str, ...]) -> type:
    namespace = {"__module__": own.__module__, "__qualname__": own.__qualname__, "__slots__": ()}
    return type(own)(own.__name__, (own,), {**namespace, **{name: _Differs(name) for name in names}})
