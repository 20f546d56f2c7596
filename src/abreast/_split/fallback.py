"""Runs any operation on whole tensors, on one device. That is right for all, in-place writes and views included.

If an operand is scattered, this gathers it, runs on the home device, and splits the result again. If each split operand
is on one slot, as in a loop over rows, it runs on the slot of the first, and is not a slow path.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._autograd.originals import sent
from abreast._devices import send
from abreast._dispatch.stack import SPLIT, suspended
from abreast._explain.report import note_fallback, warn_once
from abreast._ops.op import Op
from abreast._split.gradients import JointIdentity, standing_for
from abreast._split.tensor import AliasSet, Split, aliased, geometry, is_scattered, on_one_slot, scattered
from abreast._split.writes import MirroredAliases, assign, wrote
from abreast._state.seeds import own_draws
from abreast._state.tree import TreeMap, leaves

#: Gathering this many elements is real work, and earns a warning.
WORTH_A_WARNING = 2**16


class _Operand:
    """One operand, and the plain tensor that stands in for it."""

    def __init__(self, operand: Tensor, plain: Tensor) -> None:
        self.operand, self.plain = operand, plain
        self.is_copy = plain is not (operand.pieces[0] if isinstance(operand, Split) else operand)
        self.version, self.storage, self.geometry = _torch.version(plain), _torch.storage_id(plain), geometry(plain)
        self._aliases: AliasSet | None = None

    def aliases(self, transform: Any) -> AliasSet:
        """The alias set for a result that is a view of the stand-in."""
        if isinstance(self.operand, Split) and not self.is_copy:
            return self.operand.alias_set()
        if self._aliases is None:
            self._aliases = MirroredAliases(self.operand, self.plain)
            if not isinstance(self.operand, Split):
                transform.arguments.setdefault(_torch.storage_id(self.operand), []).append(self._aliases)
        return self._aliases


def _gathered(x: Split, device: torch.device) -> Tensor:
    """A whole copy with the strides that one device would give it, whose version counts even in inference mode."""
    recorded = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(recorded):
        whole = x.full_tensor(device)
        dense = torch.empty_like(x.meta).stride()
        return whole if whole.stride() == dense else whole.new_empty_strided(x.shape, dense).copy_(whole)


def fallback(op: Op, *, name: str | None = None, opaque: bool = False, quietly: bool = False) -> Any:
    """Run `op`. It is `opaque` if it runs code that abreast cannot see, such as an autograd Function."""
    operands, written = leaves((op.args, op.kwargs)), op.written()
    splits = [tensor for tensor in operands if isinstance(tensor, Split)]
    lead = max(filter(is_scattered, splits), key=Split.numel, default=None)
    anchor = next(tensor for tensor in [*written, *splits] if isinstance(tensor, Split))
    group = anchor.group
    writes_plain = any(not isinstance(tensor, Split) for tensor in written)
    slot = anchor.slots[0] if anchor.axis is None and not writes_plain and (lead is None or written) else 0
    if writes_plain and (written[0].device in group.devices or written[0].device in group.staged):
        device = written[0].device
    else:
        deciding = (written or operands) if group.staged else ()
        device = group.device_near(slot, [x.pieces[0] if isinstance(x, Split) else x for x in deciding])
    if lead is not None and not quietly:
        _report(name or op.name, [tensor for tensor in splits if is_scattered(tensor)], device)

    transform, written_ids = op.transform, set(map(id, written))
    meets_sparse = any(operand.layout != torch.strided for operand in operands if not isinstance(operand, Split))
    stand_ins: dict[int, _Operand] = {}
    for operand in operands:
        if is_scattered(operand):
            plain = _gathered(operand, device)  # type: ignore[arg-type]
            plain = JointIdentity.apply(_dense, plain)[0] if meets_sparse else plain
        elif isinstance(operand, Split):
            operand.used, plain = True, send(operand.pieces[0], device)
        elif id(operand) in written_ids or _must_stay_on_host(op, operand):
            plain = operand
        elif opaque:
            plain = sent(operand, device)
        else:
            plain = transform.replica(operand, device)
        if opaque and isinstance(operand, Split) and group.is_one_process:
            standing_for(operand, plain)
        stand_ins[id(operand)] = _Operand(operand, plain)

    args, kwargs = TreeMap(lambda tensor: stand_ins[id(tensor)].plain)((op.args, op.kwargs))
    draws = device != group.home and (opaque or (op.is_random() and not group.staged))
    noting: AbstractContextManager[list[int]] = transform.noting_writes() if opaque else nullcontext([])
    with (
        own_draws(device, maybe_unused=opaque) if draws else nullcontext(),
        noting as writes,
        suspended(SPLIT) if opaque else nullcontext(),
    ):
        result = group.run_whole(op, op.like(args=args, kwargs=kwargs), opaque)
    if opaque:  # Its backward may be nonlinear in the gradient, so it needs the true one.
        group.correct_gradients(result)

    for stand_in in stand_ins.values():
        if _torch.version(stand_in.plain) != stand_in.version or id(stand_in.operand) in written_ids:
            _write_back(transform, stand_in, slot)
        elif stand_in.storage in writes or _torch.storage_id(stand_in.plain) != stand_in.storage:  # Through `.data`.
            with torch.no_grad():
                if stand_in.is_copy:
                    assign(transform, stand_in.operand, stand_in.plain, unseen=True)
                wrote(transform, stand_in.operand)

    # A view that an earlier fallback took of a scattered tensor is on the home slot. What is computed from it comes
    # back plain, so that the next layer splits it again.
    is_left_over = lead is None and slot == 0 and getattr(anchor.aliases, "source", None) is not None
    is_left_over = is_left_over and is_scattered(anchor.alias_set().source)
    outputs = leaves(result)

    def wrap(output: Tensor) -> Tensor:
        for stand_in in stand_ins.values():
            if output is stand_in.plain:  # With gradients off, a Function returns an alias of an input that needs one.
                is_alias = opaque and not torch.is_grad_enabled() and stand_in.is_copy
                return stand_in.operand.detach() if is_alias and stand_in.operand.requires_grad else stand_in.operand
        source = next((stand_in for stand_in in stand_ins.values() if aliased(output, stand_in.plain)), None)
        # Torch forbids writes to a Function's views, so those need no mirror.
        if source is not None and not (opaque and output.requires_grad):
            if not source.is_copy and not isinstance(source.operand, Split):
                return output
            view = on_one_slot(group, slot, output)
            view.aliases = source.aliases(transform)
            return view
        is_here = output.device == (group.device_near(slot, [output]) if group.staged else device)
        if not is_here or output.layout != torch.strided or output.is_nested or output.is_quantized:
            return output
        if lead is None:
            return output if is_left_over or writes_plain else on_one_slot(group, slot, output)
        if source is None and sum(aliased(output, other) for other in outputs) > 1:
            return output
        again = _split_again(transform, output, lead)
        if isinstance(again, Split) and source is not None:
            again.is_copied_view = True
        return again

    return TreeMap(wrap)(result)


def _dense(grads: Sequence[Tensor]) -> list[Tensor]:
    """An operand that meets a sparse tensor may get a sparse gradient, which could not be cut into pieces."""
    return [grad.to_dense() for grad in grads]


def _must_stay_on_host(op: Op, operand: Tensor) -> bool:
    """Lengths that torch wants on the CPU. `ctc_loss` picks cuDNN's kernel only if its integers are there."""
    are_lengths = operand is op.lengths() or op.name == "ctc_loss"
    return are_lengths and operand.device.type == "cpu" and not operand.is_floating_point()


def _split_again(transform: Any, whole: Tensor, like: Split) -> Tensor:
    """`whole`, split as `like` is if it has an axis of that length; otherwise as it is."""
    axes = [axis for axis, size in enumerate(whole.shape) if size == like.partition.total]
    if not axes or whole.ndim == 0 or _torch.overlaps_itself(whole):
        return whole
    result = scattered(transform, like.group, whole, like.axis if like.axis in axes else axes[0], like.partition)
    result.node = whole.grad_fn
    return result


def _write_back(transform: Any, stand_in: _Operand, slot: int) -> None:
    operand, plain = stand_in.operand, stand_in.plain
    has_same_storage = _torch.storage_id(plain) == stand_in.storage
    if isinstance(operand, Split) and not (has_same_storage and geometry(plain) == stand_in.geometry):
        # `resize_`, `set_` or `out=` has changed its shape or its storage.
        view = on_one_slot(operand.group, slot, plain)
        if has_same_storage and stand_in.is_copy:
            before = operand.with_parts(operand.pieces).viewing(operand)
            view.aliases = MirroredAliases(before, plain.as_strided(*stand_in.geometry))
        elif has_same_storage:
            view.aliases = operand.aliases
        operand.become(view)
    elif stand_in.is_copy:
        assign(transform, operand, plain)
    wrote(transform, operand)


def _report(name: str, gathered: list[Split], device: torch.device) -> None:
    note_fallback(name, f"gathered and run on {device}")
    if sum(tensor.numel() for tensor in gathered) >= WORTH_A_WARNING:
        warn_once(
            f"abreast has no way to run {name} on these split tensors, so it gathered them and ran it on {device} "
            "alone. The answer is right, but slower. If the rows do not interact, put the operation in a function "
            "marked with abreast.per_device. abreast.explain() lists every slow path."
        )
