"""Runs a custom autograd Function on split tensors, as one node over all their pieces.

Its forward and backward see the whole batch's shapes, and each operation in them meets its own rule. So nothing is
assumed about how its rows interact. Only code that reaches nothing but torch can run like this, and the rest gathers.
"""

from __future__ import annotations

import operator
from itertools import islice
from typing import Any

import torch

from abreast import _torch
from abreast._devices import CPU
from abreast._dispatch.shell import flatten
from abreast._dispatch.stack import PLACE, no_modes, thread
from abreast._ops.op import Op
from abreast._split.backward import is_built_in
from abreast._split.function_node import OnPieces, Step, own_method
from abreast._split.group import Group
from abreast._split.only_torch import GENERATORS, names_reached
from abreast._split.opaque import is_per_device
from abreast._split.partition import even
from abreast._split.redraws import Redraws
from abreast._split.tensor import AliasSet, Split, is_scattered

#: The ways to run a Function. One that is `RESTORING` saves or sets the state of a generator.
GATHERED, SPREAD, RESTORING = range(3)

_DIFFERENTIATING = frozenset("backward grad vjp jvp".split())


def way_to_run(op: Op, owner: Any) -> int:
    """How to apply `owner`, a Function or scripted code, to the arguments of `op`. It is the same on all ranks."""
    if not isinstance(owner, type) or is_built_in(owner) or is_per_device(owner) or op.kwargs or not _torch.is_eager():
        return GATHERED
    transform, group = op.transform, op.transform.group
    if [each.level for each in thread.stack if each is not transform] != [PLACE] * group.is_placed:
        return GATHERED
    if not all(is_scattered(x) and x.group is group for x in op.tensors() if isinstance(x, Split)):
        return GATHERED
    methods = [own_method(owner, name) for name in ("forward", "backward", "setup_context")]
    names = names_reached([*methods, *op.args]) if all(methods[:2]) else None
    if names is None or (transform.fsdp is not None and names & _DIFFERENTIATING):
        way = GATHERED
    else:
        way = (GATHERED if group.is_placed else RESTORING) if names & GENERATORS else SPREAD
    return way if group.is_one_process or _is_common(group, way) else GATHERED


def _is_common(group: Group, way: int) -> bool:
    """Whether all ranks have found `way`. The code may reach what only one of them has, such as a logger."""
    slots = even(group.size, group.size)
    return group.counted(slots, [way] * len(group.slots(slots))) is slots.stretched(way)


def run_split(op: Op, owner: Any, way: int) -> Any:
    """Apply the Function `owner` to the arguments of `op`."""
    for x in op.args:
        if isinstance(x, Split):
            x.used = True
    returned: list[Any] = []
    inputs, transform = flatten(op.args)[0], op.transform

    def apply() -> Any:
        modes = _torch.mode_stacks()
        with no_modes():
            return OnPieces.apply(Step(op, owner), (op, modes, returned), *inputs)

    before = transform.redraws
    try:
        if way == RESTORING and transform.group.home != CPU:
            transform.redraws = Redraws(before.seen if before else {})
        # A pipeline must know of the node, to place its backward. Shown the pieces, it would bring them together.
        parts = iter(transform.handed_down(op.like(apply, ()), owner).run())
    finally:
        transform.redraws = before
    (result,) = returned

    def tracked(y: Any) -> Any:
        if not isinstance(y, Split):
            return next(parts)
        pieces = list(islice(parts, len(y.pieces)))
        is_same = all(map(operator.is_, pieces, y.pieces))  # For an input that is returned, torch gives a view.
        if is_same and (y.aliases is None or (y.aliases.base is not None and y.aliases.base() is y)):
            return y
        view = y.with_parts(pieces).viewing(y, y.meta)
        if view.requires_grad:
            view.aliases, view.is_copied_view = _BehindFunction(y.alias_set()), True
        return view

    return tuple(map(tracked, result)) if isinstance(result, tuple) else tracked(result)


class _BehindFunction(AliasSet):
    """The aliases of a Function's result that shares memory with `others`, but must not be taken for their view.

    Gathered as a view of its base, its gradient would go past the Function's backward.
    """

    def __init__(self, others: AliasSet) -> None:
        self.others = others

    def changed(self, transform: Any, origin: AliasSet | None = None) -> None:
        with torch.no_grad():
            self.others.changed(transform)
        super().changed(transform, origin)
