"""Which device keeps each parameter under `shard=True`, and what happens where two of them meet."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._devices import made_current, move
from abreast._ops.op import Op
from abreast._state import flat_weights

# A parameter that is trained has a gradient and, with Adam, two tensors of state.
_TRAINED = 4


def homes(module: nn.Module, devices: Sequence[torch.device], *, shard: bool) -> Callable[[Tensor], torch.device]:
    """Gives the device of each of the model's tensors: the first, but with `shard` the parameters are divided."""
    owners = _shard_plan(module, devices) if shard else {}
    return lambda tensor: owners.get(id(tensor), devices[0])


def place(module: nn.Module, devices: Sequence[torch.device], *, shard: bool) -> None:
    """Move each tensor to its home. One on `meta` goes there as it is loaded."""
    if shard:  # Moving an RNN flattens it.
        flat_weights.install()
    home = homes(module, devices, shard=shard)
    move(module, lambda tensor: tensor.device if tensor.is_meta else home(tensor))


def adopt(module: nn.Module, devices: Sequence[torch.device], *, shard: bool) -> None:
    """Move the tensors that a placed model has just been given to the first device. Shards stay where they are."""
    move(module, lambda tensor: tensor.device if tensor.is_meta or (shard and tensor.device in devices) else devices[0])


def _shard_plan(module: nn.Module, devices: Sequence[torch.device]) -> dict[int, torch.device]:
    """A device for each parameter, by its id: the largest first, each to the device that has least.

    Parameters stay whole, so that they remain the same objects under the same names. Scalars, which users put in
    their loss, stay on the first device, and so do those of norm layers that use buffers, and those of scripted code.
    An RNN's stay together, since cuDNN puts them in one block.
    """
    at_home = (_torch.NormWithStatistics, torch.jit.ScriptModule)
    staying = {id(p) for child in module.modules() if isinstance(child, at_home) for p in child.parameters()}
    parameters = [p for p in module.parameters() if not nn.parameter.is_lazy(p)]
    staying |= {id(p) for p in parameters if p.numel() == 1}
    together = {id(p): [p] for p in parameters}
    for rnn in (child for child in module.modules() if isinstance(child, nn.RNNBase)):
        block = list({id(q): q for p in rnn.parameters() for q in together[id(p)]}.values())
        together.update(dict.fromkeys(map(id, block), block))
    blocks = [(staying.isdisjoint(map(id, block)), block) for block in {id(b): b for b in together.values()}.values()]
    load, plan = dict.fromkeys(devices, 0), dict[int, torch.device]()
    for is_free, block in sorted(blocks, key=lambda each: (each[0], -sum(map(_nbytes, each[1])))):
        device = min(reversed(load), key=load.__getitem__) if is_free else devices[0]
        plan |= dict.fromkeys(map(id, block), device)
        load[device] += sum(_nbytes(p) * (_TRAINED if p.requires_grad else 1) for p in block)
    return plan


def size_of(modules: Sequence[nn.Module]) -> int:
    """The bytes in the parameters of `modules`."""
    parameters = {id(p): p for module in modules for p in module._parameters.values() if p is not None}
    return sum(_nbytes(p) for p in parameters.values() if not nn.parameter.is_lazy(p))


def _nbytes(parameter: Tensor) -> int:
    if parameter.layout == torch.strided:
        return parameter.nbytes
    return (parameter.detach().coalesce() if parameter.is_sparse else parameter).values().nbytes


#: Operators whose operands may be on different devices.
_CROSS_DEVICES = frozenset(
    "to copy_ data= grad= backward grad type_as view_as reshape_as expand_as _has_compatible_shallow_copy_type".split()
)


def run_across_shards(
    op: Op, written: list[Tensor], shards: Sequence[torch.device], replica: Callable[..., Tensor]
) -> Any:
    """Run `op`. If its operands are on several of `shards`, it runs where it writes, or else on the first."""
    devices = {tensor.device for tensor in op.tensors()}.intersection(shards)
    # `_foreach_add` and the fused optimizers take a list for `self`, and pair up their lists' items by device.
    if len(devices) < 2 or op.name in _CROSS_DEVICES or isinstance(op.get("self"), (list, tuple)):
        with made_current(*devices) if len(devices) == 1 and _torch.is_dispatcher_op(op.func) else nullcontext():
            return op.run()
    with made_current(target := written[0].device if written else shards[0]):
        return op.run(lambda tensor: replica(tensor, target) if tensor.device in devices else tensor)
