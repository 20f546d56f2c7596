"""Gives the tensors that are on `meta` their values, each on its own device, and keeps the others from being used."""

from __future__ import annotations

import math
from collections.abc import Callable, Container
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from abreast import _torch
from abreast._devices import send
from abreast._ops.op import Op
from abreast._state.modules import modules_of

#: Gives the device for a parameter or a buffer.
Where = Callable[[Tensor], torch.device]


def empty_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The parameters and buffers that are on `meta`, by name. A tied one is there under each of its names."""
    named = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    return {name: x for name, x in named if x.is_meta and not nn.parameter.is_lazy(x)}


def without_values(names: list[str]) -> RuntimeError:
    return RuntimeError(
        f"{len(names)} of the model's tensors, such as {names[:3]}, are still on 'meta'. Load them with the wrapper's "
        "load_state_dict, under these names. A buffer that is not in the state dict must be assigned, or built on the "
        "CPU."
    )


class NoMixing(TorchFunctionMode):
    """Raises where a tensor on `meta` meets a real one. Some kernels would return uninitialized memory."""

    def __init__(self, names: list[str]) -> None:
        super().__init__()
        self._names = names

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op = Op(func, args, kwargs or {})
        is_mixed = any(x.is_meta for x in op.tensors()) and any(x.ndim and not x.is_meta for x in op.tensors())
        if is_mixed and not any(x.is_meta for x in op.written()):
            raise without_values(self._names)
        return op.run()


def fill(
    model: nn.Module, state: dict[str, Any], prefix: str, where: Where, *, assign: bool, lent: Container[int] = ()
) -> None:
    """Give each tensor on `meta` the value that `state` has for it, before `load_state_dict` is given that state.

    The tensor then takes its value's place in `state`. So it is not copied twice, and `assign` unties nothing.
    A tensor whose id is in `lent` may share its value's memory, as the caller is about to copy it.
    """
    first_values: dict[int, Tensor] = {}
    reads_as_it_is = not any(map(_torch.has_own_loading, modules_of(model)))
    for name, tensor in empty_tensors(model).items():
        value = state.get(prefix + name)
        if not isinstance(value, Tensor) or _torch.has_own_kernels(tensor):  # FSDP fills its own.
            continue
        if value.is_meta or value.shape != tensor.shape:
            continue
        if tensor.is_meta:
            first_values[id(tensor)], device = value, where(tensor)
            with torch.inference_mode(False), torch.no_grad():
                if id(tensor) in lent and not value.is_inference():
                    become(tensor, value if assign else value.to(tensor.dtype))
                else:  # A copy that also converts would do so on the host.
                    real = value if value.dtype == tensor.dtype and not assign else send(value.detach(), device)
                    become(tensor, real if assign else torch.empty_like(tensor, device=device).copy_(real))
        if reads_as_it_is and _is_same(value, first_values[id(tensor)]):
            state[prefix + name] = tensor


def _is_same(x: Tensor, y: Tensor) -> bool:
    return x is y or (_torch.storage_id(x) == _torch.storage_id(y) and x.storage_offset() == y.storage_offset())


def allocate(model: nn.Module, where: Where) -> None:
    """Give memory to each tensor on `meta`. Floats are NaN, so that one that is never initialized shows."""
    for tensor in empty_tensors(model).values():
        if tensor.is_meta:
            with torch.inference_mode(False):
                real = torch.empty_like(tensor, device=where(tensor))
                become(tensor, real.fill_(math.nan if real.is_floating_point() or real.is_complex() else 0))


def become(tensor: Tensor, real: Tensor) -> None:
    """Put `real` inside `tensor`. That stays the same object, so tied weights, hooks and optimizers still have it."""
    real = real.detach().requires_grad_(tensor.requires_grad)
    if _torch.has_own_kernels(tensor):  # Such a subclass keeps its data in attributes.
        vars(real).update(vars(tensor) | vars(real))
        torch.utils.swap_tensors(tensor, real)
    else:
        _torch.swap_contents(tensor, real)
    _torch.attach_leaf_hooks(tensor)
