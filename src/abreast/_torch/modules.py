"""Modules: the attributes in which `nn.Module` keeps its tensors, hooks and compiled code."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

BatchNorm = torch.nn.modules.batchnorm._BatchNorm
NormWithStatistics = torch.nn.modules.batchnorm._NormBase

#: The attributes that hold a module's backward hooks.
BACKWARD_HOOKS = ("_backward_pre_hooks", "_backward_hooks")
#: The attributes that hold every hook that calling a module leads to, in forward or in backward.
CALL_HOOKS = ("_forward_pre_hooks", "_forward_hooks", *BACKWARD_HOOKS)
#: The tables that say how to call some of those.
CALL_HOOK_OPTIONS = ("_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs", "_forward_hooks_always_called")
#: All that a module knows of those hooks.
CALL_HOOK_STATE = (*CALL_HOOKS, *CALL_HOOK_OPTIONS, "_is_full_backward_hook")
#: The attributes that hold the hooks of `state_dict` and `load_state_dict`.
STATE_DICT_HOOKS = (
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)
#: Every attribute that nn.Module gives itself, but `training`.
MODULE_STATE = frozenset(vars(torch.nn.Module())) - {"training"}
#: Where `Module.compile` keeps the compiled call.
COMPILED_CALL = "_compiled_call_impl"
#: Attributes that torch derives from the others, and `rederive` makes again.
DERIVED_STATE = frozenset({"_flat_weights", "_flat_weight_refs", "flatten_parameters", COMPILED_CALL})


def flat_weights(rnn: torch.nn.RNNBase) -> list[Any]:
    """The weights that an RNN hands to its kernel. One that a hook has yet to compute is None."""
    return rnn._flat_weights


def own_tensors(module: torch.nn.Module) -> tuple[Any, Any]:
    """The tables, by name, of a module's own parameters and buffers. An entry may be None, and may be assigned."""
    return module._parameters, module._buffers


def forward_hook_tables(module: torch.nn.Module) -> tuple[Any, Any]:
    """The module's forward pre-hooks and forward hooks, each by the id of its handle."""
    return module._forward_pre_hooks, module._forward_hooks


def own_children(module: torch.nn.Module) -> Any:
    """The table, by name, of a module's children. An entry may be None, and a child may have several names."""
    return module._modules


def uncompiled_call(module: torch.nn.Module) -> Callable[..., Any]:
    """What calling `module` runs, hooks included, if it has no `COMPILED_CALL`."""
    return module._call_impl


def is_compiled(module: torch.nn.Module) -> bool:
    """Whether `module` is what `torch.compile(another_module)` returns."""
    return "dynamo_ctx" in vars(module)


def rederive(module: torch.nn.Module) -> None:
    """Make the `DERIVED_STATE` of a module that was put together from another's attributes."""
    if isinstance(module, torch.nn.RNNBase):
        module._init_flat_weights()
    elif is_compiled(module):
        module._initialize()  # type: ignore[operator]


def has_old_backward_hooks(module: torch.nn.Module) -> bool:
    """Whether it has hooks from the deprecated `register_backward_hook`."""
    shared: Any = torch.nn.modules.module
    if shared._global_backward_hooks and shared._global_is_full_backward_hook is False:
        return True
    return bool(module._backward_hooks) and module._is_full_backward_hook is False


def is_backward_hook(function: Any) -> bool:
    """Whether `function` is the autograd Function that full backward hooks hang on. It does no work."""
    return function is torch.nn.modules._functions.BackwardHookFunction


def script_method(module: Any, name: str) -> Any:
    """A scripted module's compiled method, even if an attribute hides it."""
    return module._c._get_method(name)


def blank_scripted(module: Any) -> Any:
    """A shallow copy of a scripted module, whose parameters, buffers and children are still to be assigned."""
    return module._replicate_for_data_parallel()


def swap_parametrizations(cache: dict[Any, Any]) -> dict[Any, Any]:
    """Have `parametrize.cached()` keep its weights in `cache`, and return where it kept them so far."""
    module: Any = torch.nn.utils.parametrize
    before, module._cache = module._cache, cache
    return before
