"""`shard=True` under torchrun, which is FSDP2."""

from __future__ import annotations

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from abreast import _torch
from abreast._dispatch.shell import flatten
from abreast._dispatch.stack import current_transform, in_members
from abreast._distributed.collectives import replicated
from abreast._distributed.reducer import is_reducers_hook
from abreast._distributed.world import World
from abreast._explain.report import warn_once
from abreast._loading.empty import become
from abreast._ops import families
from abreast._ops.op import Op
from abreast._stacked.absence import anyone_absent
from abreast._state.contents import Closed
from abreast._state.modules import is_wrapper, modules_of, skip_flatten_parameters
from abreast._state.tree import leaves, map_tree

_CONTAINERS = (nn.ModuleList, nn.Sequential)
_NOT_BLOCKS = (*_CONTAINERS, nn.ModuleDict, nn.ParameterList)
_GRADIENT_SETTERS = ("requires_grad_", "requires_grad=", "grad=", "_grad=")
_ABOUT_A_TENSOR = families.DESCRIPTIONS | {"device", "requires_grad", "is_meta", "__hash__", "__len__"}

#: For each model, the ids of its unsharded parameters.
_sharded_models: weakref.WeakKeyDictionary[nn.Module, set[int]] = weakref.WeakKeyDictionary()
_meshes: set[Any] = set()


def refuse(what: str) -> NoReturn:
    """`what` may go on with a repair of its own."""
    repair = ", or pass shard=False." if ". " in what else ". Pass shard=False."
    raise RuntimeError(f"Under torchrun, shard=True is FSDP2, which does not support {what}{repair}")


def is_sharded(tensor: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # Slow to import.
    return module is not None and isinstance(tensor, module.DTensor)


def refuse_member_copy(stacked: nn.Module) -> None:
    """A copy of a member would take FSDP's hooks along, and a write to one row of a sharded weight would be lost."""
    if any(stacked is module for model in _sharded_models for module in modules_of(model)):
        refuse("member() or load_member(). Go through the state dict, which has a row for each member")


def for_member_optimizer(parameters: list[Tensor]) -> AbstractContextManager[None]:
    """The context for a step of `abreast.optim`. In it a plain tensor, such as N rates, may meet sharded parameters."""
    module = sys.modules.get("torch.distributed.tensor")
    if module is None or module.DTensor not in map(type, parameters):
        return nullcontext()
    from torch.distributed.tensor.experimental import implicit_replication

    for model, unsharded_ids in _sharded_models.items():
        # The record of which members took part stays with the unsharded parameter, so the others would step too.
        if anyone_absent(unsharded_ids) and not set(map(id, parameters)).isdisjoint(map(id, model.parameters())):
            refuse("a step of abreast.optim for which only some members have a gradient, as after a subset's call")
    return implicit_replication()


def unsharded(tensor: Any, world: World) -> Tensor:
    """All of a weight that is read without calling the module that owns it, differentiably."""
    from torch.distributed.tensor import Partial

    if tensor.placements[0].is_partial():  # Such as a sum over a weight. DTensor cannot give it the gradient below.
        return replicated(tensor.full_tensor(), world)
    return tensor.full_tensor(grad_placements=[Partial("avg")])


def check_shardable(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if is_sharded(parameter):
            refuse(f"parameters that are sharded already, such as {name!r}. Wrap the model once")
        if nn.parameter.is_lazy(parameter):
            refuse(f"lazy parameters, such as {name!r}. Run the model once before you wrap it")
        _check_hooks(name, _torch.hooks_of(parameter))


def _check_hooks(name: str, hooks: Iterable[Any]) -> None:
    if not all(map(is_reducers_hook, hooks)):
        refuse(
            f"gradient hooks on parameters, such as {name!r}, which would never fire. Call "
            "register_post_accumulate_grad_hook after wrapping, or edit .grad after backward"
        )


def _backward(run: Callable[..., Any], request: _torch.Backward) -> Any:
    """FSDP keeps the sharded parameters out of the graph, so a pass for them would silently give no gradient."""
    inputs = [_torch.leaf_of(x.node) if isinstance(x, GradientEdge) else x for x in request.inputs]
    asked = {id(x) for x in inputs if is_sharded(x)}
    if asked and any(id(p) in asked for model in _sharded_models for p in model.parameters()):
        refuse("parameters as the inputs of backward or autograd.grad. Call backward() alone, and read .grad")
    return run(request)


def _check_dtensor(tensor: Any, *assigned: Any) -> None:
    """Sees `tensor.item()` and `tensor.data = assigned`, which silently go wrong on what is made of sharded weights."""
    if tensor.device_mesh not in _meshes:
        return
    if not assigned and any(placement.is_partial() for placement in tensor.placements):
        warn_once(
            "This number is from this rank's part of the sharded weights alone. Call .full_tensor() first, on every "
            "rank.",
            category=UserWarning,
        )
    for value in assigned if current_transform() is None else ():  # A call has its own check.
        with torch.no_grad():  # `p.data += 1` assigns the memory that it has.
            if not is_sharded(value) or _torch.storage_id(value.to_local()) != _torch.storage_id(tensor.to_local()):
                refuse("assigning to the .data of a sharded tensor, which would be lost. Write .data.copy_(...)")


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


class _Replaced(nn.Parameter):
    """What a parameter becomes once FSDP has put another in its place. An optimizer would silently skip it."""

    @property
    def grad(self) -> NoReturn:  # type: ignore[override]
        refuse("a Parameter from before the model was wrapped, as it makes new ones. Build the optimizer afterwards")

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if Op(func, args, kwargs or {}).name not in _ABOUT_A_TENSOR:
            warn_once(
                "This Parameter is from before the model was wrapped. Under torchrun, shard=True makes new ones, and "
                "this one is no longer trained or used. Call model.parameters() again.",
                category=UserWarning,
            )
        with _torch.no_interception():
            return func(*args, **(kwargs or {}))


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
                vars(module).pop("_is_fsdp_managed_module", None)
        for parameter in originals:
            parameter.__class__ = _Replaced
        modules_of(model)[0].register_load_state_dict_pre_hook(_shard_loaded)
        world.reducers.add(self)
        _sharded_models[model] = self._unsharded_ids
        _meshes.add(mesh)
        _torch.reroute_backward(_backward)
        _torch.watch_dtensors(DTensor, _check_dtensor)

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
            _check_hooks(name, (_torch.hook_table(parameter) or {}).values())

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
