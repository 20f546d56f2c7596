"""Hands a stacked operation to the transforms below as one operator, where they could not follow its steps."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from abreast._dispatch.rules import Decline, Rule
from abreast._dispatch.shell import Shell
from abreast._ops.op import Op
from abreast._ops.operands import map_operands, tensors_in
from abreast._ops.over_rows import over_rows
from abreast._stacked.tensor import Stacked, stack_or_plain, wrap


def holds_shell(op: Op) -> bool:
    """Whether an operand is a shell of a lower level, such as a split tensor, or its stack is one."""
    return any(isinstance(stack_or_plain(x), Shell) for x in op.tensors())


def as_one_operator(rule: Rule, op: Op) -> Any:
    """`rule(op)`. If members are split over devices, each device runs the rule on its own members' plain stacks."""
    operands = {id(x): x for x in op.tensors()}.values()
    stacked, shared = [x for x in operands if type(x) is Stacked], [x for x in operands if type(x) is not Stacked]
    result: Any = None

    def run(stacks: Sequence[Tensor], others: Sequence[Tensor]) -> list[Tensor] | None:
        nonlocal result
        own = dict(zip(map(id, [*stacked, *shared]), [*map(wrap, stacks), *others], strict=True))
        try:
            result = rule(op.mapped(lambda x: own[id(x)]))
        except Decline:  # The split rule that calls this would take it for its own.
            return None
        return list(map(stack_or_plain, tensors_in(result)))

    written = list(map(stack_or_plain, op.written()))
    stacks = over_rows(run, [x.stack for x in stacked], shared, written=written, random=op.is_random())
    if stacks is None:
        raise Decline
    given = {id(x.stack): x for x in stacked}
    outputs = (given[id(stack)] if id(stack) in given else wrap(stack) for stack in stacks)
    return map_operands(lambda _: next(outputs), result)


def merges_members(rule: Rule) -> Rule:
    """Decorator, for a rule that merges the members into channels or a table's rows, which no split rule cuts."""

    @functools.wraps(rule)
    def run(op: Op) -> Any:
        return as_one_operator(rule, op) if holds_shell(op) else rule(op)

    return run
