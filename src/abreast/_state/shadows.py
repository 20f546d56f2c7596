"""Shadows: shallow copies of a model's modules, on which a call runs with other tensors than the model's own.

The model itself is never changed for the length of a call. So another thread, a signal handler or the code after
Ctrl-C always finds it whole.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._state.contents import blank_like, is_constant, parts_of, refill
from abreast._state.hooks import Hook, HookTable, proxy_of
from abreast._state.objects import ObjectMap, find_in
from abreast._state.overlays import SLOTS as SLOTS
from abreast._state.overlays import Overlay
from abreast._state.proxies import is_proxy
from abreast._state.variables import Missing

#: A module's `__dict__`.
State = dict[str, Any]

#: Attributes that are nn.Module's machinery, and not the model's own values.
MACHINERY = _torch.MODULE_STATE | _torch.DERIVED_STATE
call_hooks = operator.itemgetter(*_torch.CALL_HOOKS)


def modules_of(root: nn.Module, wrappers: list[nn.Module] | None = None) -> list[nn.Module]:
    """Each module of the tree once, with abreast's wrappers replaced by what they wrap, and added to `wrappers`."""
    found, seen = [root], {id(root)}
    for index, module in enumerate(found):
        while "_wrapped" in vars(module) and "_modules" not in vars(module):
            if wrappers is not None:
                wrappers.append(module)
            module = found[index] = vars(module)["_wrapped"]
        for child in module._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def loose_names(state: State) -> list[str]:
    """The names of a module's own attributes that may lead to tensors or modules."""
    return [key for key in state.keys() - MACHINERY if not is_constant(state[key])]


def keep_weights_apart() -> None:
    """Takes the place of an RNN's `flatten_parameters`, which would hand cuDNN weights that it cannot own."""


def _same(value: Any) -> Any:
    return value


class Shadows:
    """A shadow for each module of `root`. It is of the module's class, and between `hold` and `release` it has other
    attributes. At other times it shares the module's, so one that the user's code has kept does no harm.

    Closures, bound methods, lists and objects that lead to a module lead to its shadow instead.
    """

    def __init__(self, root: nn.Module) -> None:
        self._wrappers: list[nn.Module] = []
        #: The real modules, in the order in which their states are given.
        self.modules = modules_of(root, self._wrappers)
        self._root = root
        self._pairs = {id(module): (module, _blank(module)) for module in (*self.modules, *self._wrappers)}
        self._real = {id(shadow): module for module, shadow in self._pairs.values()}
        self._states: Sequence[State] = ()

    def __del__(self) -> None:
        for module, shadow in getattr(self, "_pairs", {}).values():
            if hasattr(type(module), "__del__"):  # It would close what the real module still uses.
                object.__setattr__(shadow, "__class__", nn.Module)

    @property
    def root(self) -> nn.Module:
        return self.of(self._root)

    def of(self, module: Any) -> Any:
        """The shadow of `module`; any other value as it is."""
        return self._pairs.get(id(module), (None, module))[1]

    def pairs(self) -> list[tuple[Any, Any]]:
        """Each module and its shadow."""
        return list(self._pairs.values())

    @classmethod
    def holding(cls, root: nn.Module, substitute: Callable[[Tensor], Tensor]) -> Shadows:
        """Shadows that hold `substitute(tensor)` for each parameter and buffer. Call `release` when they have run."""
        self = cls(root)
        states = []
        for module in self.modules:
            tables = {
                slot: {name: x if x is None else substitute(x) for name, x in getattr(module, slot).items()}
                for slot in SLOTS
            }
            if isinstance(module, torch.jit.ScriptModule):  # Its tables are in C++.
                children = {name: self.of(child) for name, child in module._modules.items()}
                for name, value in chain(*(table.items() for table in (*tables.values(), children))):
                    setattr(self.of(module), name, value)
            states.append({**vars(module), **tables})
        self.hold(states)
        return self

    def hold(
        self,
        states: Sequence[State],
        loose: Iterable[list[str]] | None = None,
        sealed: Iterable[Any] = (),
        in_backward: Callable[[Hook], Hook] | None = None,
    ) -> None:
        """Make `states` the shadows' attributes. Whatever the call assigns lands in them.

        Args:
            states: A new dict for each of `modules`, with new tables of parameters and buffers.
            loose: The `loose_names` of each, if they are known.
            sealed: Objects that must not be copied.
            in_backward: Takes the place of `adapted` for backward hooks, which run after `release`.
        """
        self._states, self._sealed = states, [(value, value) for value in sealed]
        self._maps: dict[bool, ObjectMap] = {}
        self._overlay: Overlay | None = None
        self._hooks: list[tuple[State, str, Any]] = []
        self._tables: list[State] = []
        self._loose = list(map(loose_names, states) if loose is None else loose)
        pairs = self._pairs
        for module, shadow in pairs.values():
            if type(shadow) is not type(module):
                object.__setattr__(shadow, "__class__", type(module))
        for module, state, names in zip(self.modules, states, self._loose, strict=True):
            if isinstance(module, torch.jit.ScriptModule):
                continue
            state["_modules"] = {name: x if x is None else pairs[id(x)][1] for name, x in state["_modules"].items()}
            for key in (*names, _torch.COMPILED_CALL) if _torch.COMPILED_CALL in state else names:
                if key in state:
                    state[key] = self.inward(state[key])
            if any(call_hooks(state)):
                self._hooks += [(state, key, state[key]) for key in _torch.CALL_HOOKS if state[key]]
            if isinstance(module, nn.RNNBase):
                state["flatten_parameters"] = keep_weights_apart
            self._tables += (state, state["_parameters"], state["_buffers"], state["_modules"])
            object.__setattr__(pairs[id(module)][1], "__dict__", state)
        for state, key, table in self._hooks:
            state[key] = HookTable(table, in_backward if in_backward and key in _torch.BACKWARD_HOOKS else self.adapted)
        for wrapper in self._wrappers:
            own = {**vars(wrapper), "_wrapped": self.of(vars(wrapper)["_wrapped"])}
            object.__setattr__(self.of(wrapper), "__dict__", own)
        self._before = self._contents()
        #: Whether the model has hooks, functions, or objects that lead to its modules.
        self.has_code = bool(self._hooks) or any(
            new is not old or callable(old) for mapper in self._maps.values() for old, new in mapper.met()
        )

    def overlay(self) -> Overlay:
        """While the shadows are held: a context in which the real modules show the shadows' tensors."""
        if self._overlay is None:
            pairs = zip(self.modules, self._states, strict=True)
            self._overlay = Overlay(self._root, (x for x in pairs if not isinstance(x[0], torch.jit.ScriptModule)))
        return self._overlay

    def _contents(self) -> list[Any]:
        return list(chain.from_iterable(map(dict.values, self._tables)))

    def _map(self, proxies: bool) -> ObjectMap:
        if proxies not in self._maps:
            pairs = [(module, proxy_of(shadow, module) if proxies else shadow) for module, shadow in self.pairs()]
            self._maps[proxies] = (_Inward if proxies else _InwardByKeys)(_same, [*self._sealed, *pairs])
        return self._maps[proxies]

    def inward(self, value: Any) -> Any:
        """`value`, leading to the shadows where it led to the modules."""
        return self._map(proxies=False)(value)

    def adapted(self, hook: Hook) -> Hook:
        """`hook`, which takes a module first, ready to be called on a shadow."""
        to_proxies = self._map(proxies=True)
        outside = to_proxies(hook)
        # A hook of torch's, or one that belongs to the model as `self.remember` does, works on the shadows alone.
        is_own = outside is not hook and bool(find_in(hook, lambda value: value is self._root))
        if is_own or type(hook).__module__.startswith("torch."):
            return self.inward(hook)

        def run(shadow: nn.Module, *rest: Any) -> Any:
            module = self._real.get(id(shadow), shadow)
            if outside is not hook or not self._states or differing(vars(module), vars(shadow)):
                return outside(to_proxies(module), *rest)
            before = vars(module).copy()
            try:
                with self.overlay():
                    return hook(module, *rest)
            finally:  # What the hook has assigned belongs to the call.
                for key in differing(before, vars(module)):
                    assign(vars(shadow), key, vars(module).get(key, Missing))
                    assign(vars(module), key, before.get(key, Missing))

        return run

    def release(self) -> bool:
        """End `hold`, and make the states lead to the real modules again. Says if the call assigned anything.

        What the call did to the copy of a list or an object is carried over to the original.
        """
        now = self._contents()
        assigned = len(now) != len(self._before) or not all(map(operator.is_, now, self._before))
        self._outward: ObjectMap | None = None
        if self._overlay is not None:
            self._overlay.close()
        for state, key, table in self._hooks:
            state[key].close()
            state[key] = table
        for wrapper in self._wrappers:
            vars(wrapper).update({key: x for key, x in vars(self.of(wrapper)).items() if key != "_wrapped"})
        for mapper in self._maps.values():
            for original, _ in mapper.opened:
                if (copy := mapper(original)) is not original:
                    refill(original, {self.outward(key): self.outward(x) for key, x in (parts_of(copy) or {}).items()})
        for module, state, loose in zip(self.modules, self._states, self._loose, strict=True):
            if isinstance(module, torch.jit.ScriptModule):
                continue
            object.__setattr__(shadow := self.of(module), "__dict__", vars(module))
            if type(shadow) is not type(module):  # The call has changed it, as an `apply` that swaps layers may.
                module.__class__ = type(shadow)
            if not assigned:
                state["_modules"] = module._modules
            for key in [*loose_names(state), "_modules"] if assigned else loose:
                if (value := state.get(key, Missing)) is not Missing:
                    state[key] = self.outward(value)
            for table in call_hooks(state) if any(call_hooks(state)) else ():  # The call may have registered some.
                table.update({key: self.outward(hook) for key, hook in table.items()})
        self._states, self._tables, self._before, self._hooks = [], [], [], []
        return assigned

    def forget(self) -> None:
        """Let go of all that the last call used, but for the shadows themselves."""
        self._maps, self._outward = {}, None

    def is_reached_from(self, value: Any) -> bool:
        """Whether code such as `value` can get at a shadow, through its closure or the objects that it holds."""
        return bool(find_in(value, lambda item: is_proxy(item) or id(item) in self._real))

    def outward(self, value: Any) -> Any:
        """After `release`: `value`, leading to the modules where it led to the shadows."""
        if self._outward is None:
            copies = [(new, old) for mapper in self._maps.values() for old, new in mapper.pairs() if new is not old]
            copies = [pair for pair in copies if not isinstance(pair[0], set)]  # Nothing has carried changes back.
            shadows = [(shadow, module) for module, shadow in self.pairs()]
            real = [(module, module) for module, _ in self.pairs()]
            self._outward = ObjectMap(_same, [*self._sealed, *real, *shadows, *copies])
        return self._outward(value)


class _Inward(ObjectMap):
    def _map(self, value: Any) -> Any:
        # A copy of an object with a finalizer would close what the original still uses.
        return value if hasattr(type(value), "__del__") else super()._map(value)


class _InwardByKeys(_Inward):
    """Also copies a table that a closure looks modules up in. A proxy would be found in the original."""

    def _holds_layers(self, value: Any, depth: int = 2) -> bool:
        keys = list(value) if isinstance(value, (dict, set)) else []
        return super()._holds_layers(value, depth) or super()._holds_layers(keys, 0)


def differing(first: State, second: State) -> list[str]:
    """The names of the model's own attributes in which two states differ."""
    if odd := [key for key in second if type(key) is not str]:  # Comparing these names has an effect.
        return odd
    names = (first.keys() | second.keys()) - MACHINERY
    return [key for key in names if first.get(key, Missing) is not second.get(key, Missing)]


def assign(state: State, key: str, value: Any) -> None:
    if value is Missing:
        state.pop(key, None)
    else:
        state[key] = value


def _blank(module: nn.Module) -> nn.Module:
    if isinstance(module, torch.jit.ScriptModule):
        return _torch.blank_scripted(module)
    return blank_like(module)
