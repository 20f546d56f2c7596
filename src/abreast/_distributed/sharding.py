"""`shard=True` under torchrun, which is FSDP2."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from abreast._core import private
from abreast._core.shell import flatten
from abreast._core.tree import leaves, map_tree
from abreast._distributed.world import World

_CONTAINERS = (nn.ModuleList, nn.Sequential)


def refuse(what: str) -> NoReturn:
    raise RuntimeError(f"Under torchrun, shard=True is FSDP2, which does not support {what}. Pass shard=False.")


def is_sharded(tensor: Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # Slow to import.
    return module is not None and isinstance(tensor, module.DTensor)


def unsharded(tensor: Any) -> Tensor:
    """All of a weight that is read without calling the module that owns it, differentiably."""
    from torch.distributed.tensor import Partial

    return tensor.full_tensor(grad_placements=[Partial("avg")])


def check_shardable(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            refuse(f"lazy parameters, such as {name!r}. Run the model once before you wrap it")
        if parameter.ndim == 0:
            refuse(f"scalar parameters, such as {name!r}. Give it the shape (1,)")


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists of layers."""
    for child in module.children():
        if isinstance(module, _CONTAINERS) and not isinstance(child, (*_CONTAINERS, nn.ModuleDict, nn.ParameterList)):
            yield child
        else:
            yield from _blocks(child)


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))


def _without_views(result: Any) -> Any:
    """FSDP hangs a hook on each result, which a view loses when it is written to."""
    return map_tree(
        lambda y: y.clone() if y.requires_grad and any(map(private.is_view, flatten([y])[0])) else y, result
    )


class _Root(nn.Module):
    """Owns the parameters that no block does. Every call goes through it, so any method and any child finds them."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, run: Callable[[], Any], results: list[Any]) -> list[Tensor]:
        results.append(_without_views(run()))
        return flatten(leaves(results))[0]


class Shards:
    """Shards a model, a block at a time, and stands where a `Reducer` would."""

    def __init__(self, model: nn.Module, world: World, device: torch.device) -> None:
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import fully_shard

        mesh, uses = DeviceMesh.from_group(world.gradients, device.type), _uses(model)
        # A block that shares a parameter with another is left to the root.
        blocks = [block for block in _blocks(model) if (own := _uses(block)) and own.items() <= uses.items()]
        blocks = [block for block in dict.fromkeys(blocks) if not isinstance(block, torch.jit.ScriptModule)]
        self._root: Any = _Root(model)
        self._whole: set[int] = set()
        self._syncing = True
        for block in blocks:
            block.register_forward_hook(lambda _, __, result: _without_views(result))
        for unit in (*blocks, self._root):
            fully_shard(unit, mesh=mesh, reshard_after_forward=True)
            self._note_once(unit)
        world.reducers.add(self)

    def _note_once(self, unit: nn.Module) -> None:
        """FSDP makes its whole parameters as a unit first runs, and keeps them."""

        def note(*_: Any) -> None:
            self._whole.update(id(p) for p in unit.parameters() if not is_sharded(p))
            handle.remove()

        handle = unit.register_forward_pre_hook(note)

    def __contains__(self, parameter: object) -> bool:
        return id(parameter) in self._whole

    @property
    def syncing(self) -> bool:
        return self._syncing

    @syncing.setter
    def syncing(self, value: bool) -> None:
        self._syncing = value
        self._root.set_requires_gradient_sync(value)

    def run(self, call: Callable[[], Any]) -> Any:
        results: list[Any] = []
        try:
            self._root(call, results)
        except BaseException:
            if hasattr(self._root, "reset_iter_state"):  # Since torch 2.13.
                self._root.reset_iter_state()
            raise
        return results[0]

    def begin(self, *_: Any) -> None:
        """Told that backward has reached a call's result."""
        if torch.is_grad_enabled():
            refuse("a gradient of a gradient (create_graph=True)")
