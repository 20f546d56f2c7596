"""Whether some code can reach nothing but torch's operators, and so can be given split tensors.

It follows every name in the code to what that stands for, and refuses whatever it does not know. The verdict decides
between two right answers. If a kernel that needs a tensor's address slips by, the split tensor raises.
"""

from __future__ import annotations

import dis
from collections.abc import Iterable
from functools import lru_cache, partial
from numbers import Number
from types import BuiltinFunctionType, CodeType, FunctionType, MethodDescriptorType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from abreast._dispatch.shell import StandIn
from abreast._ops.operands import ATOMS
from abreast._split.tensor import Split

_PACKAGES = frozenset("torch einops math builtins operator _operator functools itertools contextlib typing".split())
# The parts of torch that want plain tensors, whatever names they are imported under.
_REFUSED_MODULES = tuple(
    f"torch.{name}." for name in "distributed func _functorch jit _ops _dynamo utils.dlpack autograd.forward_ad".split()
)
_CONSTANTS = ATOMS | {bytes, range, type(...), torch.memory_format, torch.layout, Tensor, nn.Parameter, Split}
_CONSTANTS |= {torch.no_grad, torch.enable_grad, torch.autocast}  # As decorators.
#: The functions that save or set the state of the default generators.
GENERATORS = frozenset(
    "get_rng_state set_rng_state get_rng_state_all set_rng_state_all get_device_states set_device_states fork_rng "
    "manual_seed manual_seed_all".split()
)
#: No split tensor is an instance of these.
OLD_TYPES = frozenset(f"{kind}Tensor" for kind in "Float Double Half BFloat16 Long Int Short Char Byte Bool".split())
_REFUSED = frozenset(
    # Memory, and kernels from outside torch.
    "data_ptr storage untyped_storage numpy as_strided as_strided_ set_ __dlpack__ to_dlpack from_dlpack ops _C jit "
    "Stream Event stream current_stream record_stream distributed "
    # Generators that the pieces' draws would not follow, or that would come to differ between ranks.
    "seed seed_all Generator default_generator default_generators "
    # What a split tensor or the stand-in for `ctx` cannot do.
    "func vmap jacobian hessian forward_ad mark_dirty save_for_forward saved_variables to_save next_functions metadata "
    "register_hook register_prehook grad_fn __class__ __dict__".split()
).union(OLD_TYPES)
# These reach names that are not in the code, or tell a split tensor from a plain one.
_REFUSED_GLOBALS = frozenset("type getattr eval exec globals locals vars __import__".split())
# What runs when a module or a class is called, though no code names it.
_IMPLIED = frozenset(
    "forward __call__ __getattr__ __getitem__ __enter__ __exit__ _modules _forward_hooks _forward_pre_hooks "
    "_backward_hooks _backward_pre_hooks".split()
)
# An inner Function gets a verdict of its own on these, as it is applied.
_OF_A_FUNCTION = ("forward", "backward", "setup_context")


@lru_cache(maxsize=1024)
def _names(code: CodeType) -> tuple[frozenset[str], frozenset[str]] | None:
    """The globals and all the names that some code uses, with its inner functions. None if it is refused."""
    steps = list(dis.get_instructions(code))
    inner = [_names(each) for each in code.co_consts if isinstance(each, CodeType)]
    own = frozenset(step.argval for step in steps if step.opname == "LOAD_GLOBAL")
    if None in inner or any(step.opname == "IMPORT_NAME" for step in steps):
        return None
    keywords = [name for each in code.co_consts if type(each) is tuple for name in each]
    if own & _REFUSED_GLOBALS or not _REFUSED.isdisjoint(code.co_names) or "is_grads_batched" in keywords:
        return None
    found = [(own, frozenset(code.co_names)), *filter(None, inner)]
    return frozenset().union(*(each for each, _ in found)), frozenset().union(*(each for _, each in found))


def _is_known(package: Any) -> bool:
    return isinstance(package, str) and package.partition(".")[0] in _PACKAGES


def _is_refused(module: Any) -> bool:
    return f"{module}.".startswith(_REFUSED_MODULES)


def _is_own_tensor(value: Any) -> bool:
    """Whether `value` is a kind of split tensor, a member's weight or a dry one, with no methods of the user's."""
    kind = type(value)
    return kind.__bases__ in ((Split,), (nn.Parameter,), (StandIn,)) and kind.__module__.startswith("abreast.")


class _Walk:
    def __init__(self) -> None:
        self.names = set(_IMPLIED)
        #: The attributes of each module and class that was reached. Those that some code names are followed.
        self.tables: list[Any] = []

    def step(self, value: Any) -> Iterable[Any] | None:
        """What `value` leads to, or None if it is refused."""
        if isinstance(value, Number) or _is_own_tensor(value):
            return ()
        if isinstance(value, (tuple, list, set, frozenset)):
            return value
        if isinstance(value, dict):
            return value.values()
        if isinstance(value, (MethodType, staticmethod, classmethod)):
            return value.__func__, getattr(value, "__self__", None)
        if isinstance(value, partial):
            return value.func, value.args, value.keywords
        if isinstance(value, property):
            return (value.fget,)
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, (BuiltinFunctionType, MethodDescriptorType)):
            package = getattr(getattr(value, "__objclass__", value), "__module__", None)
            return self._known(package, value.__name__) if _is_known(package) else None
        if isinstance(value, ModuleType):
            if not _is_known(value.__name__):
                self.tables.append(vars(value))
            return None if _is_refused(value.__name__) else ()
        if isinstance(value, type):
            if _is_known(value.__module__):  # Torch derives classes from the user's, to parametrize them.
                return (
                    value.__bases__ if issubclass(value, nn.Module) else self._known(value.__module__, value.__name__)
                )
            if not issubclass(value, (nn.Module, torch.autograd.Function)):
                return None
            skipped = () if issubclass(value, nn.Module) else _OF_A_FUNCTION
            self.tables.append({name: item for name, item in vars(value).items() if name not in skipped})
            return value.__bases__
        if isinstance(value, nn.Module) and not isinstance(value, torch.jit.ScriptModule):
            self.tables.append(vars(value))
            is_torchs = _is_known(getattr(type(value).forward, "__module__", None))  # It may call an `activation`.
            return type(value), *filter(callable, vars(value).values() if is_torchs else ())
        return None

    def _known(self, module: Any, name: str) -> Iterable[Any] | None:
        """For a function or a class of one of the known packages."""
        self.names.add(name)
        return None if name in _REFUSED or _is_refused(module) else ()

    def _function(self, function: Any) -> Iterable[Any] | None:
        if _is_known(module := function.__globals__.get("__name__")) and not self._wraps_other_code(function):
            return None if _is_refused(module) else self._known(function.__module__, function.__name__)
        if (names := _names(function.__code__)) is None:
            return None
        self.names |= names[1]
        try:
            cells = [cell.cell_contents for cell in function.__closure__ or ()]
        except ValueError:  # A variable has no value yet.
            return None
        return *cells, function.__defaults__, function.__kwdefaults__, *map(function.__globals__.get, names[0])

    @staticmethod
    def _wraps_other_code(function: Any) -> bool:
        """Whether it comes from a decorator such as `custom_fwd`, around code that is not torch's."""
        return hasattr(function, "__wrapped__") and not _is_known(function.__module__)


def names_reached(values: Iterable[Any]) -> set[str] | None:
    """All names that some functions may use, or None if they reach beyond torch. `values` has their arguments too."""
    walk, waiting, followed = _Walk(), list(values), (0, 0)
    seen: dict[int, Any] = {}
    while waiting:
        if type(value := waiting.pop()) not in _CONSTANTS and id(value) not in seen:
            seen[id(value)] = value
            if (reached := walk.step(value)) is None:
                return None
            waiting += reached
        if not waiting and followed != (now := (len(walk.names), len(walk.tables))):
            followed, waiting = now, [table[name] for table in walk.tables for name in table.keys() & walk.names]
    return walk.names
