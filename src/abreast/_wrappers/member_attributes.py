"""How the user reaches the members' attributes through an Ensemble, where the code must see one member's shapes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from torch import nn

from abreast import _torch
from abreast._dispatch.interrupts import guarded
from abreast._explain.report import warn_once
from abreast._members import attributes, export
from abreast._members.inner_state import INNER
from abreast._members.layout import Layouts
from abreast._members.member_hooks import warn_of_parameter_hooks
from abreast._members.members import Members
from abreast._members.run import looped
from abreast._members.slices import Slices
from abreast._ops.operands import ATOMS
from abreast._stacked.binding import Binding
from abreast._state.modules import MODULE_INTERNALS, is_wrapper, modules_of
from abreast._wrappers.base import Path, Wrapper, descend, unwrap

E = TypeVar("E", bound="MemberAttributes")
# What a subset's methods do to the members that it leaves out, and the repair.
_FOR_ALL_MEMBERS = {
    "load_state_dict": "overwrites the other members too. Use load_member(i, source) for each member",
    "requires_grad_": "applies to the other members too. Use abreast.optim's freeze to stop some members",
}


def _overrides_train(root: nn.Module) -> bool:
    return any(type(module).train is not nn.Module.train for module in modules_of(root))


def _innermost(module: nn.Module) -> nn.Module:
    """The module that has the attributes of `module`, which may be an Ensemble inside the members."""
    return _innermost(module._wrapped) if is_wrapper(module) else unwrap(module)


class MemberAttributes(Wrapper):
    """A base of `Ensemble`, and of nothing else."""

    def _warn_of_subset(self, method: str) -> None:
        if len(self) < self._total:
            warn_once(
                f"A subset has the whole ensemble's parameters, so its {method} {_FOR_ALL_MEMBERS[method]}, or call "
                f"{method} on the ensemble if all are meant.",
                category=UserWarning,
            )

    @guarded
    def _apply_to(self, path: Path, fn: Callable[[nn.Module], None]) -> None:
        def find(binding: Binding) -> Callable[[], None]:
            def visit() -> None:
                root = binding.inward(self._wrapped)
                with nullcontext() if self._is_dealt() else layouts.turn(root):
                    descend(root, path).apply(binding.inward(fn))
                warn_of_parameter_hooks(root)

            return visit

        def visit_block(members: Members, *_: Any) -> None:
            looped(members, find, (), {}, Slices(members.count, leaves=True))

        with self._held("runs apply") as members:
            if self._is_dealt():
                return self._dealt_call("apply", visit_block, find, (), {})
            layouts = Layouts(members.stacks, len(self))
            try:
                looped(members, find, (), {}, Slices(len(self), leaves=True))
            except BaseException:
                layouts.undo()
                raise
            layouts.keep()

    def apply(self: E, fn: Callable[[nn.Module], None]) -> E:
        """Call `fn` on every module of every member in turn. It sees each member's own shapes.

        It may add and remove parameters and children, as pruning and `weight_norm` do, if it treats all members alike.
        """
        self._apply_to((), fn)
        return self

    def train(self: E, mode: bool = True) -> E:
        """As on any module. If the members' class has a `train` of its own, that sees each member's own shapes."""
        if _overrides_train(self._wrapped):
            self._view(None)._call((), "train", mode)
            return self
        return super().train(mode)

    def _exported(self) -> AbstractContextManager[None]:
        """The context in which the modules have the attributes that a running export has given them."""
        is_outermost = _torch.is_exporting() and self._level != INNER
        return export.leaving_as_it_was(self._wrapped, self._shared) if is_outermost else nullcontext()

    def _read(self, path: Path, module: nn.Module, name: str) -> Any:
        with self._exported():
            return self._attribute(path, module, name)

    def _attribute(self, path: Path, module: nn.Module, name: str) -> Any:
        if name == "apply":
            return functools.partial(self._apply_to, path)
        if name in ("train", "eval") and _overrides_train(module):
            return functools.partial(self._call, path, name)
        if name in _FOR_ALL_MEMBERS:
            self._warn_of_subset(name)
        own = _innermost(module)
        if attributes.is_property(own, name):  # Its code expects one member's shapes.
            return self._call(path, "__getattribute__" if own is module else "__getattr__", name)
        value = super()._read(path, module, name)
        if name in MODULE_INTERNALS or name not in vars(own) or any(value is shared for shared in self._shared):
            return value
        known = [(other, other) for other in (*self._shared, *modules_of(self._wrapped))]
        return attributes.Unstacked(self._total, known, self._level == INNER)(value)

    def _write(self, path: Path, module: nn.Module, name: str, value: Any) -> None:
        if self._indices is not None and name != "training":
            raise RuntimeError(f"Setting {name!r} on a subset would change all members. Set it on the ensemble.")
        if attributes.is_property(_innermost(module), name):
            self._call(path, "__setattr__", name, value)
            return
        is_boxed = self._level == INNER and type(value) not in ATOMS and name != "training"
        with self._exported(), self._held(f"is given the attribute {name!r}") if is_boxed else nullcontext():
            own = module if is_boxed else _innermost(module)
            super()._write(path, own, name, attributes.to_store(own, name, unwrap(value), self._total, self._shared))
        if type(value) not in ATOMS:
            self._deal_again()
