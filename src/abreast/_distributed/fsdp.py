"""`shard=True` under torchrun, which is FSDP2."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._dispatch.shell import flatten
from abreast._dispatch.stack import in_members
from abreast._distributed.sharded import (
    Replaced,
    check_dtensor,
    check_hooks,
    is_sharded,
    meshes,
    refuse,
    refuse_as_inputs,
    sharded_models,
    unsharded,
)
from abreast._distributed.world import World
from abreast._loading.empty import become
from abreast._ops.op import Op
from abreast._state.contents import Closed
from abreast._state.modules import is_wrapper, modules_of, skip_flatten_parameters
from abreast._state.tree import leaves, map_tree

_CONTAINERS = (nn.ModuleList, nn.Sequential)
_NOT_BLOCKS = (*_CONTAINERS, nn.ModuleDict, nn.ParameterList)
_GRADIENT_SETTERS = ("requires_grad_", "requires_grad=", "grad=", "_grad=")


class _Result(torch.autograd.Function):
    """The identity on a result. Backward reaches it first, so `begin` can raise before FSDP's state has changed."""

    @staticmethod
    def forward(ctx: Any, result: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return result.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The items of the outermost lists of layers. Ensembles are left to the root, and so is an item that holds one.

    An Ensemble reads all its weights as its call begins, and a subset's gradient may come after a block's backward.
    """
    for child in () if is_wrapper(module) else module.children():
        is_item = isinstance(module, _CONTAINERS) and not isinstance(child, _NOT_BLOCKS)
        if is_item and not any(map(is_wrapper, child.modules())):
            yield child
        else:
            yield from _blocks(child)


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))


def _shard_loaded(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Let `load_state_dict` take the plain model's tensors."""
    from torch.distributed.tensor import distribute_tensor

    parameters: Any = model.named_parameters(prefix.removesuffix("."), remove_duplicate=False)
    for name, p in parameters:
        if is_sharded(p) and isinstance(value := state.get(name), Tensor) and value.shape == p.shape:
            if not is_sharded(value):
                state[name] = value = distribute_tensor(value.detach(), p.device_mesh, p.placements, src_data_rank=None)
            if p.is_meta and not value.is_meta:
                become(p, value.to(p.dtype, copy=True))


def _replicate_scalars(model: nn.Module, mesh: Any) -> set[nn.Parameter]:
    """FSDP cannot cut a scalar, so every rank keeps it. As a DTensor, it can share an optimizer with the others."""
    from torch.distributed.tensor import DTensor, Replicate

    made: dict[int, nn.Parameter] = {}
    for table in (module._parameters for module in model.modules()):
        for name, p in table.items():
            if p is not None and p.ndim == 0:
                table[name] = made.setdefault(
                    id(p), nn.Parameter(DTensor.from_local(p.detach().clone(), mesh, [Replicate()]), p.requires_grad)
                )
    return set(made.values())


class _OutsideMembers(Closed):
    """A forward hook that `call_each` skips, since FSDP would put the block's own weights in place of the given ones.

    Any weight that is not given is then gathered where it is used.
    """

    def __init__(self, hook: Callable[..., Any]) -> None:
        self.hook = hook

    def __call__(self, *args: Any) -> Any:
        return None if in_members() else self.hook(*args)


class _Root(nn.Module):
    """Owns the parameters that no block does. Every call goes through it, so any method and any child finds them."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, run: Callable[[], Any], results: list[Any]) -> list[Tensor]:
        results.append(run())
        return flatten(leaves(results))[0]


class FullyShard:
    """Shards a model, a block at a time, and takes the place of a `Reducer`."""

    def __init__(self, model: nn.Module, world: World, device: torch.device) -> None:
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import DTensor

        mesh, uses = DeviceMesh.from_group(world.gradients, device.type), _uses(model)
        # A block that shares a parameter with another is left to the root.
        blocks = [block for block in _blocks(model) if (own := _uses(block)) and own.items() <= uses.items()]
        blocks = [block for block in dict.fromkeys(blocks) if not isinstance(block, torch.jit.ScriptModule)]
        self._root: Any = _Root(model)
        self._world, self.syncing, self._latest_pass = world, True, -1
        #: The ids and the storages of the unsharded parameters, which FSDP gives a unit while it runs.
        self._unsharded_ids: set[int] = set()
        self._unsharded_storages: set[int] = set()
        #: Those parameters, and the places among them of the ones whose gradients have yet to be sent.
        self._unsharded: list[Tensor] = []
        self._unsent: set[int] = set()
        originals = list(model.parameters())
        scalars = _replicate_scalars(model, mesh)
        for module in model.modules():
            if isinstance(module, nn.RNNBase):  # cuDNN would move the weights out of the buffer that FSDP fills.
                vars(module)["flatten_parameters"] = skip_flatten_parameters
        for unit in (*blocks, self._root):
            tables = _torch.forward_hook_tables(unit)
            users_hooks = {key for table in tables for key in table}
            if unit is not self._root:
                unit.register_forward_hook(lambda _, __, result: self._safe_result(result))
            fully_shard(unit, mesh=mesh, reshard_after_forward=True, ignored_params=scalars)
            self._note_once(unit)
            for table in tables:
                table.update({key: _OutsideMembers(table[key]) for key in table.keys() - users_hooks})
        for module in model.modules():
            if hasattr(type(module), "generate"):  # By this mark, transformers would have the ranks vote on each token.
                _torch.drop_fsdp_mark(module)
        for parameter in originals:
            parameter.__class__ = Replaced
        modules_of(model)[0].register_load_state_dict_pre_hook(_shard_loaded)
        world.reducers.add(self)
        sharded_models[model] = self._unsharded_ids
        meshes.add(mesh)
        _torch.reroute_backward(refuse_as_inputs)
        _torch.watch_dtensors(DTensor, check_dtensor)

    def _note_once(self, unit: nn.Module) -> None:
        """Note the unit's unsharded parameters, which FSDP makes as the unit first runs, and then keeps."""

        def note(*_: Any) -> None:
            parameters = [p for p in unit.parameters() if not is_sharded(p)]
            self._unsharded += parameters
            self._unsharded_ids.update(map(id, parameters))
            self._unsharded_storages.update(map(_torch.storage_id, parameters))
            handle.remove()

        handle = unit.register_forward_pre_hook(note)

    def _safe_result(self, result: Any) -> Any:
        """Clone each parameter in `result`, which FSDP will free, and each view, whose hook a write would remove."""

        def safe(y: Tensor) -> Tensor:
            parts = flatten([y])[0]
            is_freed = not self._unsharded_storages.isdisjoint(map(_torch.storage_id, parts))
            return y.clone() if is_freed or (y.requires_grad and any(map(_torch.is_view, parts))) else y

        return map_tree(safe, result)

    def with_unsharded_weights(self, op: Op) -> Op:
        """`op`, with sharded weights gathered where they meet other tensors. Refuses a write that would be lost."""
        if op.name in ("register_hook", "register_post_accumulate_grad_hook") and op.args[0] in self:
            refuse(f"{op.name} on a parameter inside a call, where it would see this rank's gradient alone")
        if written := op.written():
            if op.name not in _GRADIENT_SETTERS and any(self._loses(op, tensor) for tensor in written):
                refuse(f"writing to a parameter inside a call, as {op.name} does. Do that between calls, on .module")
            if any(map(is_sharded, written)):
                return op
        if len(set(map(is_sharded, op.tensors()))) < 2:
            return op
        return op.mapped(self._plain)

    def _plain(self, tensor: Tensor) -> Tensor:
        return unsharded(tensor, self._world) if is_sharded(tensor) else tensor

    def _loses(self, op: Op, written: Tensor) -> bool:
        if is_sharded(written):
            return op.name == "data="
        return _torch.storage_id(written) in self._unsharded_storages and not _torch.in_fsdp()

    def __contains__(self, parameter: object) -> bool:
        return id(parameter) in self._unsharded_ids

    def set_syncing(self, value: bool) -> None:
        self.syncing = value
        self._root.set_requires_gradient_sync(value)

    def run(self, call: Callable[[], Any]) -> Any:
        results: list[Any] = []
        recorded, first = torch.is_grad_enabled(), _torch.next_node_number()
        self._check_hooks()
        try:
            # FSDP keeps the tensors that it makes in a first call, and could not write to those of inference mode.
            with torch.inference_mode(False), torch.set_grad_enabled(recorded):
                self._root(lambda: self._safe_result(map_tree(self._plain, call())), results)
        except BaseException:
            if hasattr(self._root, "reset_iter_state"):  # Since torch 2.13.
                self._root.reset_iter_state()
            raise

        def own_node(y: Tensor) -> Tensor:
            parts, rebuild = flatten([y])
            is_new = any(part.grad_fn is not None and _torch.node_number(part.grad_fn) >= first for part in parts)
            return rebuild(list(map(_Result.apply, parts)))[0] if is_new else y

        return map_tree(own_node, results[0]) if recorded else results[0]

    def _check_hooks(self) -> None:
        for name, parameter in self._root.model.named_parameters():
            check_hooks(name, (_torch.hook_table(parameter) or {}).values())

    def begin(self) -> None:
        """Backward has reached a call's result."""
        if torch.is_grad_enabled():
            refuse("a gradient of a gradient (create_graph=True)")
        if self._latest_pass != (task := _torch.backward_task()):
            self._latest_pass = task
            self._check_hooks()  # Some may have come after the call.
            self._unsent.update(
                i for i, p in enumerate(self._unsharded) if p.requires_grad and _torch.will_accumulate(p)
            )
            if self.syncing:
                self._world.note_sent(*sorted(self._unsent))
                self._unsent.clear()

    def follow_moves(self) -> None:
        """The parameters have new memory. FSDP learns of that from a unit's `_apply`, and the model is no unit."""
        self._root._apply(lambda tensor: tensor, recurse=False)
