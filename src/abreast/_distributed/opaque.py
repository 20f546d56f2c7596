"""Runs code that abreast cannot see into, such as an autograd Function, on gathered rows."""

from __future__ import annotations

from typing import Any, NoReturn

from abreast._distributed import indices
from abreast._distributed.places import Run, Watching
from abreast._ops.op import Op
from abreast._split.tensor import Split
from abreast._state.tree import leaves


def run_opaque(op: Op, whole: Op) -> Any:
    """Run `whole`, which is `op` on the gathered operands, and follow indices into it."""
    operands = leaves((op.args, op.kwargs))
    for operand, plain in zip(operands, leaves((whole.args, whole.kwargs)), strict=False):
        if (origin := indices.origin_of(operand)) is not None:
            indices.mark(plain, origin)
    # A backward that differentiates a closure by its arguments would not find these in it, as it has their copies.
    copied = {id(x) for x in operands if isinstance(x, Split) and x.requires_grad}

    def follow(inner: Op, run: Run) -> Any:
        if any(id(x) in copied for x in inner.tensors()):
            _refuse_closure()
        return indices.follow(inner, run)

    with Watching(follow):
        result = whole.run()
    if any(isinstance(y, Split) for y in leaves(result)):
        _refuse_closure()
    return result


def _refuse_closure() -> NoReturn:
    raise RuntimeError(
        "Under torchrun, abreast cannot run an autograd Function that reaches the batch's rows through a closure or an "
        "attribute. Pass that tensor through abreast.gather first, and use the result in both places."
    )
