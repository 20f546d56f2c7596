"""What follows when a rule raises: either the user's arguments are wrong, or the rule has a bug."""

from __future__ import annotations

from typing import Any

from abreast._dispatch.shell import memory_id
from abreast._explain.report import note_fallback, warn_once
from abreast._ops.op import Op
from abreast._stacked.fallback import assign, check_writable, fallback, is_dense, loop
from abreast._stacked.tensor import Stacked, count_of, wrap


def after_failure(op: Op, error: str) -> Any:
    """Run an operation whose rule raised `error`. Only the loop can tell whose fault that was, as vmap is lenient.

    If the arguments are wrong, torch's error comes in one member's shapes. If they are not, a warning says so.
    """
    tensors, written = op.tensors(), op.written()
    if any(type(x) is not Stacked and not is_dense(x) for x in tensors):  # No rule is meant for these.
        return fallback(op)
    result = loop(_on_copies(op, written, error) if written else op, count_of(*tensors))
    note_fallback(op.name, f"its fused rule raised {error}")
    warn_once(
        f"abreast's fused rule for {op.name} failed on arguments that torch accepts, so {op.name} runs member by "
        f"member, which is right but slow. This is a bug in abreast: please report it. The rule raised {error}",
        category=RuntimeWarning,
    )
    if written:
        raise op.transform.diverged(f"the fused rule for {op.name} failed, perhaps after it had written")
    return result


def _on_copies(op: Op, written: list[Any], error: str) -> Op:
    """`op`, writing to copies, since the rule may have written already."""
    check_writable(op)
    copies = {id(x): wrap(x.stack.clone()) for x in written}
    for x in written:  # Changes no value, but raises where torch forbids the write itself, as to a leaf.
        assign(op, x, copies[id(x)].stack)
    read = {memory_id(x) for x in op.tensors() if id(x) not in copies}
    if not read.isdisjoint(map(memory_id, written)):  # Torch may refuse an overlap, which copies do not have.
        raise op.transform.diverged(f"{op.name} writes to memory that it also reads, and raised {error}")
    return op.mapped(lambda x: copies.get(id(x), x))
