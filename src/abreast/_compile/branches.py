"""Branches on the data alone, such as `if mask.all()`. Their conditions are computed ahead of a replay, as guards."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from abreast import _torch
from abreast._autograd.graph import reachable
from abreast._compile import graphs
from abreast._compile.operators import draws, is_plain
from abreast._ops.op import Op
from abreast._ops.operands import tensors_in

#: How many such branches one call may have.
MOST_BRANCHES = 16


class Branches:
    """Follows a call's operators. `outcomes` are the truth values that it has read, of which it may have `most`."""

    def __init__(self, most: int) -> None:
        self.most = most
        self.outcomes: list[bool] = []
        # The storages that cannot be computed ahead, as they come from a draw or a write, or only at a cost.
        self._late: set[int] = set()

    def is_condition(self, op: Op) -> bool:
        is_truth = op.func is _torch.ITEM and op.args[0].dtype is torch.bool
        is_truth |= op.func is _torch.EQUAL and op.args[0].shape == op.args[1].shape
        if not is_truth or len(self.outcomes) >= self.most:
            return False
        return all(map(is_plain, op.args)) and not _has_weights(op.args) and self._late.isdisjoint(_storages(op.args))

    def note(self, op: Op, result: Any) -> None:
        tensors = op.tensors()
        if _has_weights(tensors) or draws(op) or not self._late.isdisjoint(_storages(tensors)):
            self._late.update(_storages(tensors_in(result)))
        elif _torch.makes_new_tensors(op.func):  # A new storage may have the id of one that was freed.
            self._late.difference_update(_storages(tensors_in(result)))
        self._late.update(_storages(op.written()))


def _has_weights(tensors: Iterable[Tensor]) -> bool:
    return any(x.requires_grad or isinstance(x, nn.Parameter) for x in tensors)


def _storages(tensors: Iterable[Tensor]) -> Iterable[int]:
    return map(_torch.storage_id, filter(is_plain, tensors))


class Condition(NamedTuple):
    """`graph` computes it from the tensors at the positions `inputs` in a program's pool."""

    graph: GraphModule
    inputs: list[Any]
    outcome: bool

    def holds(self, pool: Sequence[Tensor]) -> bool:
        with torch.no_grad(), _torch.no_autocast():
            return self.graph.forward(*map(pool.__getitem__, self.inputs))[0].item() is self.outcome


def condition_at(node: Node, outcome: bool, position_of: Callable[[Node], int]) -> Condition:
    needed = set(reachable([node], lambda node: node.all_input_nodes))
    return Condition(*graphs.extract(filter(needed.__contains__, node.graph.nodes), [node], position_of), outcome)


class OtherBranch(BaseException):
    """A dry run has taken another branch than the call that was observed, whose code alone the guards cover.

    It ends the run, since that code may have effects. No `except Exception` in the function stops it.
    """
