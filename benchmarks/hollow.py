"""Runs a step of any size on the simulated devices, by leaving out its arithmetic.

abreast runs as usual, on plain tensors that the devices count against their memory. But a kernel on floats only
allocates its results, whose pages are never touched, so a model of 18 GB needs neither the memory nor the time.
Integers and bools are still computed, since models branch on masks.
"""

from __future__ import annotations

from collections import namedtuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry

aten = torch.ops.aten
Event = namedtuple("Event", "op source device nbytes flops")
# Results up to this size are zeroed, and any two tensors of floats compare as equal.
_SMALL = 64


def _tensors(value) -> list[torch.Tensor]:
    return [x for x in tree_leaves(value) if isinstance(x, torch.Tensor)]


def _key(value):
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_key, value)) if isinstance(value, (list, tuple)) else (value, type(value))


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


class Hollow(TorchDispatchMode):
    """`events` is what `simdevices.record` would have logged."""

    def __init__(self) -> None:
        super().__init__()
        self.events: list[Event] = []
        self._shapes = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if func.is_view or torch.Tag.inplace_view in func.tags or "empty" in name or name == "_unsafe_view":
            return func(*args, **kwargs)
        if name.startswith("nccl_"):
            return None
        operands = _tensors((args, kwargs))
        devices = [x for x in (kwargs.get("device"), *(x.device for x in operands)) if x is not None]
        if not any(device.type == "sim" for device in devices) or devices[0].type == "meta":
            return func(*args, **kwargs)
        is_copy = func in (aten._to_copy.default, aten.copy_.default)
        device = devices[0] if is_copy else next(device for device in devices if device.type == "sim")
        if func is aten._local_scalar_dense.default:
            self.events.append(Event("copy", str(device), "cpu", operands[0].nbytes, 0))
            return func(*args, **kwargs)
        result, flops = self._run(func, args, kwargs, operands, device)
        source = operands[-1].device if is_copy else device
        if source != device:
            self.events.append(Event("copy", str(source), str(device), result.nbytes, 0))
        else:
            written = args[0] if result is None else result
            nbytes = sum(x.nbytes for x in (*operands, *_tensors(written)))
            self.events.append(Event(f"aten::{name}", str(device), str(device), nbytes, flops))
        return result

    def _run(self, func, args, kwargs, operands, device):
        """The result and the FLOPs."""
        if operands and not any(x.is_floating_point() for x in operands):
            return func(*args, **kwargs), 0
        if func.overloadpacket.__name__.endswith("_"):
            return (args[0] if func._schema.returns else None), 0
        options = {key: item for key, item in kwargs.items() if key != "generator"}
        options |= {"device": torch.device("meta")} if "device" in options else {}
        if (key := (func, _key(args), _key(list(options.items())))) not in self._shapes:
            meta_args, options = tree_map_only(torch.Tensor, _on_meta, (args, options))
            shapes = func(*meta_args, **options)
            count = flop_registry.get(func.overloadpacket)
            self._shapes[key] = shapes, count(*meta_args, **options, out_val=shapes) if count else 0
        shapes, flops = self._shapes[key]
        if not operands and not shapes.is_floating_point():
            return func(*args, **kwargs), 0

        def allocated(like: torch.Tensor) -> torch.Tensor:
            made = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)
            return made.fill_(func is aten.eq.Tensor) if made.numel() <= _SMALL or made.dtype == torch.bool else made

        return tree_map_only(torch.Tensor, allocated, shapes), flops
