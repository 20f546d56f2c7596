"""What all wrappers share: they look like the model that they wrap, and run any of its methods."""

from __future__ import annotations

import copy
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._compile.function import CompiledFunction
from abreast._dispatch.interrupts import guarded
from abreast._dispatch.stack import MEMBERS, PLACE, thread
from abreast._dispatch.transform import call_at
from abreast._explain.report import user_depth
from abreast._ops.op import Op
from abreast._state.modules import WrapperBase, is_wrapper
from abreast._state.proxies import Proxy, target_of
from abreast._wrappers.signature import WithModelsSignature
from abreast._wrappers.stock_trainer import USE_OURS, check_caller

W = TypeVar("W", bound="Wrapper")

#: The attribute names that lead from the wrapped model to one of its modules.
Path = tuple[str, ...]

# With these read from the wrapped model, nn.Module's own walks report that model's names.
_READ_THROUGH = ("training", "_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")


class Wrapper(WrapperBase):
    """Holds `_wrapped` outside the module tree. A subclass gives `_invoke`, and keeps its state by `_own`."""

    #: Public names that belong to the wrapper, and hide any of the model's.
    _reserved: ClassVar[tuple[str, ...]] = ()
    _level = PLACE

    def __init__(self, module: nn.Module) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(
                f"{type(self).__name__} wraps an nn.Module, but got {module!r}. Pass an instance of your model."
            )
        super().__init__()
        for name in _READ_THROUGH:
            del vars(self)[name]
        self._own(_wrapped=unwrap(module))
        if hidden := [name for name in self._reserved if hasattr(module, name) and type(module) is not type(self)]:
            warnings.warn(
                f"{type(self).__name__} has its own {', '.join(hidden)}, which hides that of {type(module).__name__}. "
                "Read it from the model itself, or rename it.",
                stacklevel=user_depth(),
            )

    def _own(self, **state: Any) -> None:
        """Set attributes of the wrapper itself. Assigning any other name writes through to the model."""
        vars(self).update(state)

    def _invoke(self, path: Path, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run `method` (`__call__` for a plain call) of the module at `path`, in parallel."""
        raise NotImplementedError

    @_torch.never_compiled
    @guarded
    def _call(self, path: Path, method: str, /, *args: Any, **kwargs: Any) -> Any:
        with _torch.labelled(f"abreast.{type(self).__name__}"):
            if not thread.stack:
                check_caller(self, self._wrapped)
                result = self._invoke(path, method, args, kwargs)
            else:
                op = Op(lambda *args, **kwargs: self._invoke(path, method, args, kwargs), args, kwargs)
                result = call_at(self._level, op)
        if method == "subset" and is_wrapper(result) and self._level < MEMBERS:
            return Part(self, path, result)  # A subset of an Ensemble runs on the same devices as the whole.
        return self if result is self._wrapped else result

    @WithModelsSignature
    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return (self._compiled_call if torch.compiler.is_compiling() else self._call)((), "__call__", *args, **kwargs)

    @_torch.never_compiled
    def _compiled_call(self, /, *args: Any, **kwargs: Any) -> Any:
        """Where `torch.compile` leads. Dynamo cannot trace the transforms, so the call is recorded below them."""
        if torch.compiler.is_compiling():  # `torch.export` is running this code itself.
            return self._call(*args, **kwargs)
        if "_compiled" not in vars(self):
            self._own(_compiled=CompiledFunction(Wrapper._call, compiles=True, name=type(self).__name__))
        return self._compiled(self, *args, **kwargs)

    # Attributes

    def _read(self, path: Path, module: nn.Module, name: str) -> Any:
        """An attribute of the module at `path`. Its children and its own methods come back ready to run in parallel."""
        value = getattr(module, name)
        if isinstance(value, nn.Module) and module._modules.get(name) is unwrap(value):
            return Part(self, (*path, name), value)
        if _is_method(value, module) and (name == "forward" or not hasattr(nn.Module, name)):
            return functools.wraps(value)(functools.partial(self._call, path, _Name(name, value)))
        return value

    def _write(self, path: Path, module: nn.Module, name: str, value: Any) -> None:
        """Set an attribute of the module at `path`."""
        setattr(module, name, unwrap(value))

    def _is_own(self, name: str) -> bool:
        return "_wrapped" not in vars(self) or name in vars(self) or hasattr(type(self), name)

    def __getattr__(self, name: str) -> Any:
        if name in _READ_THROUGH and "_wrapped" in vars(self):
            return getattr(self._wrapped, name)
        if self._is_own(name) or name.startswith("__"):
            return object.__getattribute__(self, name)
        return self._read((), self._wrapped, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_own(name):
            object.__setattr__(self, name, value)
        else:
            self._write((), self._wrapped, name, value)

    def __delattr__(self, name: str) -> None:
        if self._is_own(name):
            object.__delattr__(self, name)
        else:
            delattr(self._wrapped, name)

    def __dir__(self) -> list[str]:
        return sorted({*object.__dir__(self), *dir(self._wrapped)})

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name not in ("_compiled", _torch.COMPILED_CALL)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def __repr__(self) -> str:
        lines = [*filter(None, [self.extra_repr()]), *repr(self._wrapped).splitlines()]
        return "\n  ".join([f"{type(self).__name__}(", *lines]) + "\n)"

    # nn.Module's methods that a model may override

    def train(self: W, mode: bool = True) -> W:
        self._wrapped.train(mode)
        return self

    def apply(self: W, fn: Callable[[nn.Module], None]) -> W:
        self._wrapped.apply(fn)
        return self

    def _apply(self: W, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> W:
        self._wrapped._apply(fn) if recurse else self._wrapped._apply(fn, recurse=False)
        return self

    def _replicate_for_data_parallel(self) -> NoReturn:
        """Torch's own would empty the wrapped model's tables of parameters and children."""
        raise RuntimeError(
            f"nn.DataParallel cannot copy abreast's {type(self).__name__}. Use abreast.DataParallel in its place. If "
            f"the Trainer of transformers has added it: {USE_OURS}"
        )

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapped.state_dict(*args, **kwargs)

    def _rename_keys(self, state: dict[str, Any], prefix: str) -> None:
        """Turn the keys of another wrapper's checkpoint into the model's own, in place."""
        ours = [key for key in state if key.startswith(prefix)]
        if not all(key.startswith(f"{prefix}module.") for key in ours):
            return
        own = self._wrapped.state_dict(prefix=prefix) if hasattr(self._wrapped, "module") else ()
        if not any(key in own for key in ours):
            state.update({prefix + key.removeprefix(f"{prefix}module."): state.pop(key) for key in ours})
            rename_versions(state, f"{prefix}module.", prefix)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        self._rename_keys(state_dict, prefix)
        self._wrapped._load_from_state_dict(state_dict, prefix, *args)

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        """As `nn.Module.load_state_dict`. It also takes the `module.` keys that `nn.DataParallel` saves."""
        state = copy.copy(state_dict) if isinstance(state_dict, dict) else dict(state_dict)
        self._rename_keys(state, "")
        return self._wrapped.load_state_dict(state, *args, **kwargs)


def rename_versions(state: Any, old: str, new: str) -> None:
    """A state dict notes each module's version beside its keys. Move those notes from one prefix to another."""
    if versions := getattr(state, "_metadata", None):
        dotted = {f"{name}.": version for name, version in versions.items()}
        moved = {(new + name.removeprefix(old))[:-1]: x for name, x in dotted.items() if name.startswith(old)}
        state._metadata = {**versions, **moved}


def _is_method(value: Any, module: nn.Module) -> bool:
    if isinstance(value, torch.ScriptMethod):
        return True
    if isinstance(value, functools.partial):
        return any(argument is module for argument in value.args) or _is_method(value.func, module)
    return inspect.ismethod(value) and isinstance(value.__self__, nn.Module)


class _Name(str):
    """A method's name, with the method that it stood for when it was read."""

    def __new__(cls, name: str, method: Any = None) -> _Name:
        self = super().__new__(cls, name)
        vars(self)["method"] = method
        return self


def method_of(module: nn.Module, name: str) -> Any:
    """The method to run. After `old = model.f; model.f = new`, for a method or a child, `old` must not run `new`."""
    return vars(name)["method"] if isinstance(name, _Name) else getattr(module, name)


def call_within(wrapper: Wrapper, name: str, function: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
    """Run `function` as if it were the wrapped model's method `name`."""
    return wrapper._call((), _Name(name, function), **kwargs)


def descend(module: nn.Module, path: Path) -> Any:
    """The module at `path`."""
    return functools.reduce(getattr, path, module)


def unwrap(value: Any) -> Any:
    """The module behind a `Part`; any other value as it is."""
    return unwrap(target_of(value)) if type(value) is Part else value


class Part(Proxy):
    """A module inside a wrapped model, as reached by attribute. It passes for that module, and runs in parallel."""

    __slots__ = ("_part",)

    def __init__(self, wrapper: Wrapper, path: Path, module: nn.Module) -> None:
        super().__init__(module, unwrap(module))
        object.__setattr__(self, "_part", (wrapper, path, module))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        wrapper, path, module = self._part
        return wrapper._call(path, _Name("__call__", module), *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        wrapper, path, module = self._part
        return wrapper._read(path, module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        wrapper, path, module = self._part
        wrapper._write(path, module, name, value)

    def _child(self, item: Any) -> Any:
        wrapper, path, module = self._part
        name = next((name for name, child in module._modules.items() if child is unwrap(item)), None)
        return item if name is None else Part(wrapper, (*path, name), item)

    def __getitem__(self, key: Any) -> Any:
        return self._child(super().__getitem__(key))

    def __iter__(self) -> Iterator[Any]:
        return map(self._child, super().__iter__())
