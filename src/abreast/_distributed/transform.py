"""A DataParallel call on one rank."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._dispatch.shell import flatten
from abreast._distributed import regions
from abreast._distributed.checks import collectives, indices
from abreast._distributed.checks.lists import SampleList
from abreast._distributed.checks.overcounts import Overcounts
from abreast._distributed.coincidences import MadeSizes
from abreast._distributed.fsdp import FullyShard
from abreast._distributed.regions import Run
from abreast._distributed.sharded import refuse
from abreast._distributed.world import World
from abreast._explain.report import note_fallback, noted
from abreast._ops.op import Op
from abreast._ops.operands import tensors_in
from abreast._split.backward import is_built_in
from abreast._split.fused_norm import FusedNorm
from abreast._split.group import Group
from abreast._split.partition import Partition
from abreast._split.tensor import Split
from abreast._split.transform import SplitTransform

_DIFFERENTIATING = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
_SHOWING_GRADIENTS = (Tensor.register_hook, Tensor.retain_grad)


class RankTransform(SplitTransform):
    """`rows` says who has which rows of the batch, if each rank has passed its own. `fsdp` if the model is sharded."""

    #: Whether rows have been gathered, so that a plain tensor may hold them.
    has_gathered = False
    #: The checks of arguments that may refer to the rank's own rows, if the call has any.
    sample_list: SampleList | None = None
    python_indices: indices.PythonIndices | None = None
    made_sizes: MadeSizes | None = None
    #: The ids of the tensors that the model has used, if anything needs them.
    read: set[int] | None = None
    # How many operations are under way, one inside the other.
    _depth = 0

    def __init__(
        self, group: Group, world: World, batch: int | None, dim: int, rows: Partition | None, fsdp: FullyShard | None
    ) -> None:
        super().__init__(group, batch, dim)
        self.world, self.rows, self.fsdp, self.overcounts = world, rows, fsdp, Overcounts(world, batch)
        self.has_local_rows = rows is not None
        #: The number of the call's first autograd node, and nodes that lead to nothing but parameters and collectives.
        self.first_node, self.weight_nodes = _torch.next_node_number(), set[Any]()

    def run(self, run: Callable[[], Any]) -> Any:
        """Have `run` make the call, and then do the checks that wait for its end."""
        with nullcontext() if self.sample_list is None else self.sample_list.watching():
            result = regions.within(self.overcounts, run if self.fsdp is None else partial(self.fsdp.run, run))
        self.overcounts.finish(result)
        if self.python_indices is not None:
            self.python_indices.finish()
        return result

    def maker(self) -> Callable[[], SplitTransform]:
        return partial(type(self), self.group, self.world, self.batch, self.dim, self.rows, self.fsdp)

    def partition(self, group: Group, rows: int) -> Partition:
        return self.rows if self.rows is not None and rows == self.batch else super().partition(group, rows)

    def accepts(self, rows: int) -> bool:
        # Of any other size, a rank's share could pass for its own rows.
        return super().accepts(rows) and (self.rows is None or rows == self.batch)

    def plain(self, op: Op) -> Any:
        if op.func in _SHOWING_GRADIENTS and not _torch.is_fsdp_hook(op.get("hook")):
            self.group.correct_gradients(op.args[0])
        return self._checked(op, super().plain, indices.may_have_plain_indices(op))

    def shelled(self, op: Op) -> Any:
        has_indices = indices.may_have_plain_indices(op) or indices.SplitIndices in map(type, op.tensors())
        serial, result = self.world.serial, self._checked(op, self.run_rule, has_indices)
        has_reduced = serial != self.world.serial and isinstance(result, Split) and not result.group.staged
        if has_reduced and _torch.function_of(node := result.pieces[0].grad_fn) is FusedNorm:
            self.world.number(node, serial)
        return result

    def opaque(self, op: Op, owner: Any) -> Any:
        has_splits = any(isinstance(x, Split) for x in op.tensors())
        # FSDP's identity on all arguments but the first. It can take the pieces.
        if has_splits and _torch.is_fsdp_hook(owner):
            parts, rebuild = flatten(op.args[1:])
            pairs = zip(rebuild(self.handed_down(op, owner).func(op.args[0], *parts)), op.args[1:], strict=True)
            return tuple(y.viewing(x, x._meta) if isinstance(x, Split) else y for y, x in pairs)
        # A Function that runs inside an operation, or belongs to abreast or torch, may have been given pieces.
        if has_splits or self._depth or (is_built_in(owner) and not _torch.is_backward_hook(owner)):
            return super().opaque(op, owner)
        with regions.Watching(partial(collectives.follow, self.overcounts)):
            result = super().opaque(op, owner)
        # The model's own backward may be nonlinear, so it needs true gradients.
        return self.group.correct_gradients(result)

    def _checked(self, op: Op, run: Run, has_indices: bool) -> Any:
        """Have `run` do `op`. Most checks see only the model's own operations, and not those inside a rule."""
        self._depth += 1
        try:
            op, before = op if self.fsdp is None else self.fsdp.with_unsharded_weights(op), noted()
            if has_indices:
                run = partial(indices.follow, run=run, has_gathered=self.has_gathered, in_python=self.python_indices)
            if op.func in _DIFFERENTIATING:
                run = partial(self._differentiate, run=run)
            if self._depth > 1:
                return run(op)
            if self.read is not None:
                self.read.update(map(id, op.tensors()))
            for check in (self.python_indices, self.sample_list):
                if check is not None:
                    check.see(op)
            result = collectives.follow(self.overcounts, op, run)
            if self.made_sizes is not None:
                self.made_sizes.see(op, result)
        finally:
            self._depth -= 1
        # In one process a rule may gather an index or a mask cheaply, and lists no slow path. Here it is one.
        if before is not None and (after := noted()) is not None and after[0] > before[0] and after[1] == before[1]:
            note_fallback(op.name, "an operand was gathered from all ranks")
        return result

    def _differentiate(self, op: Op, run: Run) -> Any:
        """`autograd.grad` inside a call gives the true gradients of whole tensors too."""
        if self.fsdp is not None:
            refuse(f"{op.name}() inside a call")
        result = run(op)
        if op.func is not torch.autograd.grad:
            return result
        with torch.set_grad_enabled(bool(op.kwargs.get("create_graph"))):
            return tuple(
                grad
                if grad is None or isinstance(x, Split) or self.world.reduces(x)
                else self.group.true_gradient(grad)
                for x, grad in zip(tensors_in(op.args[1]), result, strict=True)
            )
