"""Shadows: shallow copies of a model's modules, on which a call runs with other tensors than the model's own.

The model itself is not changed during the call. So another thread, a signal handler or the code after Ctrl-C always
finds it with its own tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.jit import ScriptModule

from abreast import _torch
from abreast._state.contents import Contents, blank_like, package_of, parts_of, refill
from abreast._state.hooks import Hook, HookTable, on_proxy, proxy_of
from abreast._state.modules import (
    TENSOR_TABLES,
    State,
    assign,
    call_hooks,
    differing,
    modules_of,
    object_names,
    skip_flatten_parameters,
)
from abreast._state.objects import ObjectMap, find_in
from abreast._state.overlays import Overlay
from abreast._state.proxies import is_proxy
from abreast._state.variables import Missing

# nn.Module's own `__setattr__` would register the value, and a user's class may override it.
_set = object.__setattr__
# Of the attributes of a wrapper inside the model, those that its shadow needs its own version of.
_LEAD_TO_MODULES = frozenset({"_wrapped", _torch.COMPILED_CALL})


class Hold(NamedTuple):
    """What `Shadows.hold` has made. `children` is each state's table of the shadows of its children."""

    shadows: Shadows
    states: Sequence[State]
    names: list[list[str]]
    children: list[State]
    contents: Contents


class Shadows:
    """A shadow for each module of `root`, of that module's class.

    Between `hold` and `release` a shadow has its own attributes, in which closures, bound methods, lists and objects
    lead to shadows where they led to modules. At other times it shares the module's `__dict__`, so one that the user's
    code has kept behaves as the module does.
    """

    def __init__(self, root: nn.Module) -> None:
        self._root, self._wrappers = root, list[nn.Module]()
        #: The real modules, in the order in which their states are given.
        self.modules = modules_of(root, self._wrappers)
        self._pairs = [(module, _blank(module)) for module in (*self.modules, *self._wrappers)]
        self._shadows = {id(module): shadow for module, shadow in self._pairs}
        self._real = {id(shadow): module for module, shadow in self._pairs}
        # The place, module and shadow of those that keep their state in `__dict__`. A scripted one keeps it in C++.
        eager = enumerate(self._pairs[: len(self.modules)])
        self._eager = [(place, *pair) for place, pair in eager if not isinstance(pair[0], ScriptModule)]
        self._rnns = [place for place, module, _ in self._eager if isinstance(module, nn.RNNBase)]
        self._states: Sequence[State] = ()
        self._hooks: list[tuple[State, str, Any]] = []
        self._overlay: Overlay | None = None
        self.forget()

    def __del__(self) -> None:
        for module, shadow in getattr(self, "_pairs", ()):
            if hasattr(type(module), "__del__"):  # It would close what the real module still uses.
                _set(shadow, "__class__", nn.Module)

    @property
    def root(self) -> nn.Module:
        return self.of(self._root)

    def of(self, module: Any) -> Any:
        """The shadow of `module`; any other value as it is."""
        return self._shadows.get(id(module), module)

    def has(self, shadow: nn.Module) -> bool:
        return id(shadow) in self._real

    def all(self) -> Iterable[nn.Module]:
        return self._shadows.values()

    def pairs(self) -> list[tuple[Any, Any]]:
        """Each module and its shadow."""
        return self._pairs

    @classmethod
    def holding(cls, root: nn.Module, substitute: Callable[[Tensor], Tensor]) -> Shadows:
        """Shadows that hold `substitute(tensor)` for each parameter and buffer. Call `release` when they have run."""
        self = cls(root)
        states = []
        for module in self.modules:
            tables = {
                key: {name: x if x is None else substitute(x) for name, x in getattr(module, key).items()}
                for key in TENSOR_TABLES
            }
            if isinstance(module, ScriptModule):
                children = {name: self.of(child) for name, child in module._modules.items()}
                for name, value in chain(*(table.items() for table in (*tables.values(), children))):
                    setattr(self.of(module), name, value)
            states.append({**vars(module), **tables})
        self.hold(states)
        return self

    def hold(
        self,
        states: Sequence[State],
        names: Iterable[list[str]] | None = None,
        shared: Iterable[Any] = (),
        in_backward: Callable[[Hook], Hook] | None = None,
    ) -> Hold:
        """Make `states` the shadows' attributes. Whatever the call assigns lands in them.

        Args:
            states: A new dict for each of `modules`, with new tables of parameters and buffers.
            names: The `object_names` of each, if they are known.
            shared: Objects that must not be copied.
            in_backward: Takes the place of `adapted` for backward hooks, which run after `release`.
        """
        self.forget()
        self._states, self._shared = states, list(shared)
        self._names = list(map(object_names, states) if names is None else names)
        self._overlay, self._hooks = None, []
        shadows, tables = self._shadows, list[State]()
        for place, module, shadow in self._eager:
            state = states[place]
            if type(shadow) is not type(module):  # As `parametrize` may have done since the last call.
                _set(shadow, "__class__", type(module))
            children = state["_modules"]
            state["_modules"] = {name: shadows.get(id(x), x) for name, x in children.items()} if children else {}
            if self._names[place] or _torch.COMPILED_CALL in state:
                own = state.keys() & {*self._names[place], _torch.COMPILED_CALL}
                state.update({name: self.inward(state[name]) for name in own})
            if any(call_hooks(state)):
                self._hooks += [(state, key, state[key]) for key in _torch.CALL_HOOKS if state[key]]
            tables += (state, state["_parameters"], state["_buffers"], state["_modules"])
            _set(shadow, "__dict__", state)
        for place in self._rnns:
            states[place]["flatten_parameters"] = skip_flatten_parameters
        for state, key, table in self._hooks:
            state[key] = HookTable(table, in_backward if in_backward and key in _torch.BACKWARD_HOOKS else self.adapted)
        for wrapper in self._wrappers:
            leading = vars(wrapper).keys() & _LEAD_TO_MODULES
            _set(
                self.of(wrapper), "__dict__", vars(wrapper) | {key: self.inward(vars(wrapper)[key]) for key in leading}
            )
        self._before: Contents | None = (before := Contents(tables))
        met = self._maps["shadows"].met() if "shadows" in self._maps else ()
        #: Whether the model has hooks, functions, or objects that lead to its modules.
        self.has_code = bool(self._hooks) or any(new is not old or callable(old) for old, new in met)
        return Hold(self, states, self._names, tables[3::4], before)

    def hold_again(self, hold: Hold) -> None:
        """Repeat a `hold` after which nothing was assigned. The modules must have only tensors and constants."""
        _, self._states, self._names, children, self._before = hold
        self._overlay, self._hooks, self.has_code = None, [], False
        for (_, shadow), state, own in zip(self._pairs, self._states, children, strict=True):
            state["_modules"] = own
            _set(shadow, "__dict__", state)

    def release(self) -> bool:
        """End `hold`, and make the states lead to the real modules again. Says if the call assigned anything.

        What the call did to the copy of a list or an object is carried over to the original.
        """
        assigned = self._before is not None and self._before.has_changed()
        if self._overlay is not None:
            self._overlay.close()
        for state, key, table in self._hooks:
            state[key].close()
            state[key] = table
        for wrapper in self._wrappers:
            vars(wrapper).update({key: x for key, x in vars(self.of(wrapper)).items() if key not in _LEAD_TO_MODULES})
        for inward in self._maps.values():
            for original, _ in inward.opened:
                if (copy := inward(original)) is not original:
                    refill(original, {self.outward(key): self.outward(x) for key, x in (parts_of(copy) or {}).items()})
        for place, module, shadow in self._eager:
            state = self._states[place]
            _set(shadow, "__dict__", module.__dict__)
            if type(shadow) is not type(module):  # The call has changed it, as an `apply` that swaps layers may.
                module.__class__ = type(shadow)
            if not assigned:
                state["_modules"] = module._modules
            for name in [*object_names(state), "_modules"] if assigned else self._names[place]:
                if name in state:
                    state[name] = self.outward(state[name])
            if any(tables := call_hooks(state)):  # The call may have registered some.
                for table in tables:
                    table.update({key: new for key, hook in table.items() if (new := self.outward(hook)) is not hook})
        self._states, self._before, self._hooks = [], None, []
        return assigned

    def forget(self) -> None:
        """Let go of all that the last call used, but for the shadows themselves."""
        self._maps: dict[str, ObjectMap] = {}  # From the modules to their "shadows" and their "proxies".
        self._outward: ObjectMap | None = None

    def overlay(self) -> Overlay:
        """While the shadows are held: a context in which the real modules show the shadows' tensors."""
        if self._overlay is None:
            self._overlay = Overlay(self._root, [(module, self._states[place]) for place, module, _ in self._eager])
        return self._overlay

    def _map(self, pairs: list[tuple[Any, Any]], kind: type[ObjectMap] = ObjectMap) -> ObjectMap:
        return kind(lambda value: value, [*((value, value) for value in self._shared), *pairs])

    def inward(self, value: Any) -> Any:
        """`value`, leading to the shadows where it led to the modules."""
        if "shadows" not in self._maps:
            self._maps["shadows"] = self._map(self._pairs, _ToShadows)
        return self._maps["shadows"](value)

    def _to_proxies(self, value: Any) -> Any:
        if "proxies" not in self._maps:
            self._maps["proxies"] = self._map([(x, proxy_of(shadow, x)) for x, shadow in self._pairs], _ToProxies)
        return self._maps["proxies"](value)

    def outward(self, value: Any) -> Any:
        """After `release`: `value`, leading to the modules where it led to the shadows."""
        if self._outward is None:
            # Changes to the copy of a set are not carried over, so that copy stays.
            copies = [x for inward in self._maps.values() for x in inward.inverse() if not isinstance(x[0], set)]
            modules = [(key, module) for module, shadow in self._pairs for key in (module, shadow)]
            self._outward = self._map([*modules, *copies])
        return self._outward(value)

    def is_reached_from(self, value: Any) -> bool:
        """Whether code such as `value` can get at a shadow, through its closure or the objects that it holds."""
        return bool(find_in(value, lambda item: is_proxy(item) or id(item) in self._real))

    def adapted(self, hook: Hook) -> Hook:
        """`hook`, which takes a module first, ready to be called on a shadow. See `hooks`."""
        on_proxies = self._to_proxies(hook)
        belongs_to_model = on_proxies is not hook and bool(find_in(hook, lambda value: value is self._root))
        if belongs_to_model or package_of(hook) == "torch":
            return self.inward(hook)

        def run(shadow: nn.Module, *rest: Any) -> Any:
            module = self._real.get(id(shadow), shadow)
            if on_proxies is not hook or not self._states or differing(vars(module), vars(shadow)):
                return on_proxies(self._to_proxies(module), *rest)
            before = vars(module).copy()
            try:
                with self.overlay():
                    return hook(module, *rest)
            finally:  # What the hook has assigned belongs to the call.
                for name in differing(before, vars(module)):
                    assign(vars(shadow), name, vars(module).get(name, Missing))
                    assign(vars(module), name, before.get(name, Missing))

        return run

    @contextmanager
    def lending(self, root: nn.Module) -> Iterator[None]:
        """For a block, a call of an inner Ensemble makes shadows of the shadows under `root`, and adapts their hooks.

        An `adapted` hook would see this call's tensors, and not that one's.
        """
        with ExitStack() as stack:
            for shadow in filter(self.has, modules_of(root)) if self._hooks else ():
                for table in call_hooks(vars(shadow)):
                    if isinstance(table, HookTable):
                        stack.enter_context(table.adapting(partial(self._lent, self._real[id(shadow)])))
            yield

    def _lent(self, module: nn.Module, hook: Hook) -> Hook:
        needs_shadows = self._to_proxies(hook) is not hook or package_of(hook) == "torch"
        return self.inward(hook) if needs_shadows else partial(on_proxy, hook, module)


class _ToProxies(ObjectMap):
    def _map(self, value: Any) -> Any:
        # A copy of an object with a finalizer would close what the original still uses.
        return value if hasattr(type(value), "__del__") else super()._map(value)


class _ToShadows(_ToProxies):
    """Also copies a closure's table whose keys are modules. A proxy equals its module, but a shadow does not."""

    def _holds_layers(self, value: Any, depth: int = 2) -> bool:
        keys = list(value) if isinstance(value, (dict, set)) else []
        return super()._holds_layers(value, depth) or super()._holds_layers(keys, 0)


def _blank(module: nn.Module) -> nn.Module:
    return _torch.blank_scripted(module) if isinstance(module, ScriptModule) else blank_like(module)
