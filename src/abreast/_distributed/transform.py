"""A DataParallel call on one rank."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._dispatch.stack import no_modes
from abreast._distributed import indices, own_collectives, places
from abreast._distributed.doubts import Doubt
from abreast._distributed.group import RankGroup
from abreast._distributed.lists import Suspect
from abreast._distributed.repeats import Repeats
from abreast._distributed.sharding import Shards, refuse
from abreast._explain.report import note_fallback, noted
from abreast._ops.op import Op
from abreast._ops.operands import tensors_in
from abreast._split.group import Group
from abreast._split.partition import Partition
from abreast._split.tensor import Split
from abreast._split.transform import SplitTransform

_DIFFERENTIATING = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
_SHOWING_GRADIENTS = (Tensor.register_hook, Tensor.retain_grad)


class RankTransform(SplitTransform):
    """`rows` says who has which rows of the batch, if each rank has passed its own. `fsdp` if the model is sharded."""

    group: RankGroup
    #: How many operations are under way, one inside the other.
    _operations = 0
    #: A list among the arguments that may have an entry for each of the rank's samples.
    suspect: Suspect | None = None
    #: Set if the call has integer arguments that may be a rank's own indices.
    doubt: Doubt | None = None

    def __init__(
        self, group: RankGroup, batch: int | None, dim: int, rows: Partition | None, fsdp: Shards | None
    ) -> None:
        super().__init__(group, batch, dim)
        self.rows, self.fsdp = rows, fsdp
        self.first_node = _torch.next_node_number()
        self.repeats = Repeats(group.world, batch)

    def perform(self, body: Callable[[SplitTransform], Any]) -> Any:
        """Run the whole call."""
        run = partial(body, self)
        with nullcontext() if self.suspect is None else self.suspect.watching():
            result = places.within(self.repeats, run if self.fsdp is None else partial(self.fsdp.run, run))
        self.repeats.finish(result)
        if self.doubt is not None:
            self.doubt.finish()
        return result

    def maker(self) -> Callable[[], SplitTransform]:
        return partial(RankTransform, self.group, self.batch, self.dim, self.rows, self.fsdp)

    def argument(self, tensor: Tensor, axis: int) -> Split:
        with self.active(), no_modes():  # So that the group sees that the tensor is older than the call.
            return super().argument(tensor, axis)

    def partition(self, group: Group, rows: int) -> Partition:
        return self.rows if self.rows is not None and rows == self.batch else super().partition(group, rows)

    def accepts(self, rows: int) -> bool:
        # Of any other size, a rank's share could pass for its own rows.
        return super().accepts(rows) and (self.rows is None or rows == self.batch)

    def plain(self, op: Op) -> Any:
        if op.func in _SHOWING_GRADIENTS and not _torch.is_fsdp_hook(op.arg(1, "")):
            self.group.settle(op.args[0])
        return self._run(op, partial(indices.follow, run=super().plain) if indices.may_meet(op) else super().plain)

    def shelled(self, op: Op) -> Any:
        is_followed = indices.may_meet(op) or indices.Followed in map(type, op.tensors())
        return self._run(op, partial(indices.follow, run=self.run_rule) if is_followed else self.run_rule)

    def opaque(self, op: Op, owner: Any) -> Any:
        """The backward of the model's own Function need not be linear, so it must get true gradients.

        One that runs inside an operation, or belongs to abreast or FSDP, may have been given pieces.
        """
        if any(isinstance(x, Split) for x in op.tensors()):
            return super().opaque(op, owner)
        if self._operations or getattr(owner, "__module__", "").startswith(("abreast.", "torch.distributed.")):
            return super().opaque(op, owner)
        with places.Watching(partial(own_collectives.follow, self.repeats)):
            result = super().opaque(op, owner)
        return self.group.settle(result)

    def _run(self, op: Op, run: Callable[[Op], Any]) -> Any:
        self._operations += 1
        try:
            op, before = op if self.fsdp is None else self.fsdp.fitted(op), noted()
            if op.func in _DIFFERENTIATING:
                run = partial(self._differentiate, run=run)
            if self._operations > 1:
                return run(op)
            if self.doubt is not None:
                self.doubt.see(op, indices.origin_of)
            if self.suspect is not None:
                run = partial(self.suspect.follow, run=run)
            result = own_collectives.follow(self.repeats, op, run)
        finally:
            self._operations -= 1
        # In one process a rule may read an index or a mask at little cost, and says nothing. Here that is a gather.
        if before is not None and (after := noted()) is not None and after[0] > before[0] and after[1] == before[1]:
            note_fallback(op.name, "an operand was gathered from all ranks")
        return result

    def _differentiate(self, op: Op, run: Callable[[Op], Any]) -> Any:
        if self.fsdp is not None:
            refuse(f"{op.name}() inside a call")
        result = run(op)
        if op.func is not torch.autograd.grad:
            return result
        pairs, group = zip(tensors_in(op.args[1]), result, strict=True), self.group
        with torch.set_grad_enabled(bool(op.kwargs.get("create_graph"))):
            return tuple(
                grad if grad is None or isinstance(x, Split) or group.world.reduces(x) else group.settled(grad)
                for x, grad in pairs
            )
