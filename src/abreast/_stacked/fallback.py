"""Operations with no rule: `torch.vmap` of that one operation, or else a loop over members."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._dispatch.rules import Decline, require
from abreast._dispatch.shell import memory_id, version_of
from abreast._dispatch.stack import MEMBERS, runs_below, suspended
from abreast._explain.report import note_fallback
from abreast._ops.op import Op, updates_statistics
from abreast._ops.operands import map_operands, rebuild, tensors_in
from abreast._stacked.below import as_one_operator, holds_shell
from abreast._stacked.numbers import of_member
from abreast._stacked.tensor import REFUSALS, Stacked, count_of, is_folded, wrap, wrap_all

# In torch 2.13, vmap lets an id that is out of range read another member's table, and mistakes `padding_idx`. For the
# others, PyTorch's own samples show wrong values or gradients.
_VMAP_IS_WRONG = frozenset({"embedding", "embedding_bag", "native_group_norm", "select_scatter"})


def fallback(op: Op) -> Any:
    tensors = op.tensors()
    stacked = list({id(tensor): tensor for tensor in tensors if type(tensor) is Stacked}.values())
    if not stacked:
        raise op.transform.diverged(
            f"{op.name} found a member's tensor inside an object that it cannot be taken out of"
        )
    if _torch.is_higher_order(op.func):
        raise op.transform.diverged(f"{op.name} runs functions of its own")
    if _suits_vmap(op, stacked, tensors):
        with suppress(Decline):  # The transforms below cannot follow vmap's tensors.
            return as_one_operator(_try_vmap, op) if runs_below(MEMBERS) or holds_shell(op) else _try_vmap(op)
    return loop(op, count_of(*stacked))


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_quantized


def check_writable(op: Op) -> None:
    """A call makes a plain tensor stacked before a member writes to it. Outside a call, nothing does."""
    if any(type(x) is not Stacked for x in op.written()):
        raise op.transform.diverged(f"{op.name} writes it to a plain tensor, which has room for just one")


def _suits_vmap(op: Op, stacked: list[Stacked], tensors: list[Tensor]) -> bool:
    if _torch.is_exporting():  # The graph would hold vmap's own bookkeeping.
        return False
    # The loop follows a refusal, so nothing may be written before one: only a kernel's write to its operand is safe.
    written = op.written()
    if written and (len(written) > 1 or written[0] is not op["input"] or hasattr(op.func, "__code__")):
        return False
    # vmap ignores autocast, and in places lets a member's scalar decide the dtype as if it had an axis.
    if torch.is_autocast_enabled(stacked[0].device.type) or op.name in _VMAP_IS_WRONG:
        return False
    if op.name == "roll" and not stacked[0].ndim:  # It rolls the members.
        return False
    if op.name == "linalg_pinv" and not tensors[0].numel():  # The result has no member axis.
        return False
    return not (any(x.ndim == 0 for x in tensors) and len({x.dtype for x in tensors if x.is_floating_point()}) > 1)


def _try_vmap(op: Op) -> Any:
    """Declines where torch's vmap refuses, as it does for many valid calls. That is no fault of anyone's."""
    require(not holds_shell(op))  # The loop keeps the batch split.
    stacked = list({id(x): x for x in op.tensors() if type(x) is Stacked}.values())
    writes = bool(op.written())
    returned: list[Stacked | None] = []

    def one(*members: Tensor) -> Any:
        by_id = {id(x): member for x, member in zip(stacked, members, strict=True)}
        result = op.run(lambda x: by_id.get(id(x), x))
        returned.extend(x for x, member in zip(stacked, members, strict=True) if member is result)
        if writes and not returned:  # vmap would refuse a result of None, after the write.
            returned.append(None)
        return () if returned else result

    mapped, stacks = torch.vmap(one, randomness="different"), [x.stack for x in stacked]
    with suspended(MEMBERS), _torch.vmap_without_loops():
        try:
            result = mapped(*stacks)
        except torch.OutOfMemoryError:
            raise
        except REFUSALS:
            raise Decline from None
    # A result that all members share could not be written to.
    if any(y.layout != torch.strided or (y.stride(0) == 0 and y.numel()) for y in tensors_in(result)):
        raise Decline
    note_fallback(op.name, "ran under torch.vmap")
    return returned[0] if returned else wrap_all(result)


def loop(op: Op, count: int) -> Any:
    """Run `op` once for each member, and stack the results."""
    check_writable(op)
    note_fallback(op.name, "ran member by member")
    written = {id(tensor) for tensor in op.written()}
    operands = {id(x): x for x in op.tensors()}
    rows = {key: _rows(x) for key, x in operands.items() if type(x) is Stacked and key not in written}
    taken = []

    def turn(index: int) -> Any:
        # Autograd forbids writes to what `unbind` gives, and a member's write must not spoil what another has saved.
        own = {key: operands[key].stack[index].clone() for key in written}  # type: ignore[attr-defined]
        mine = {**operands, **{key: row[index] for key, row in rows.items()}, **own}
        taken.append(mine)
        return of_member(op, index).run(lambda x: mine[id(x)])

    results = _in_turn(op, op.name, turn, count)
    for key in written:
        _write_back(op, operands[key], [mine[key] for mine in taken])
    same = {id(member): operands[key] for mine in taken for key, member in mine.items()}
    shared = {memory_id(member) for mine in taken for member in mine.values()}
    return _combine(op, op.name, results, same, shared)


def _rows(x: Stacked) -> Sequence[Tensor]:
    """Each member's tensor. Code may count on the contiguous one that a lone member has where members are folded."""
    return (x.stack.contiguous() if is_folded(x.stack) else x.stack).unbind()


def _in_turn(op: Op, name: str, turn: Callable[[int], Any], count: int) -> list[Any]:
    """Each member's result. An error is passed on only if all have one, since the model may catch it and go on."""
    results, errors = [], []
    with suspended(MEMBERS):
        for index in range(count):
            try:
                results.append(turn(index))
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                errors.append(error)
            if errors and results:
                break
    if errors and results:
        raise op.transform.diverged(f"{name} raises {type(errors[0]).__name__} in some members and not in others")
    if errors:
        raise errors[0]
    return results


def _write_back(op: Op, target: Any, members: list[Tensor]) -> None:
    if any(member.shape != target.shape for member in members):
        raise op.transform.diverged(f"{op.name} changes the shape of a tensor in place")
    assign(op, target, torch.stack(members))


def assign(op: Op, target: Any, values: Tensor) -> None:
    """Write `values` as `op` writes."""
    if getattr(op.func, "__module__", None) == "torch.nn.init" or op.name in ("embedding", "embedding_bag"):
        with torch.no_grad():  # As these functions write.
            target.stack.copy_(values)
    elif updates_statistics(op.func):  # Running statistics, whose updates autograd does not count.
        _torch.data_of(target.stack).copy_(values)
    else:
        target.stack.copy_(values)


def _combine(op: Op, name: str, results: Sequence[Any], same: dict[int, Tensor], shared: set[int]) -> Any:
    """One result from each member's. `same` maps their operands to the call's; `shared` is their memory."""
    first = results[0]
    if isinstance(first, Tensor):
        if not is_dense(first):
            raise op.transform.diverged(f"{name} gives a kind of tensor that cannot be stacked")
        if any(not isinstance(x, Tensor) or x.shape != first.shape or x.dtype != first.dtype for x in results):
            raise op.transform.diverged(f"the shape of the result of {name} depends on a member's own data")
        if id(first) in same and all(same.get(id(x)) is same[id(first)] for x in results):
            return same[id(first)]
        result = wrap(torch.stack(list(results)))
        if not shared.isdisjoint(map(memory_id, results)):
            for operand in {id(x): x for x in same.values()}.values():
                op.transform.note_false_copy(result.stack, operand)
        return result
    if isinstance(first, (tuple, list)) and tensors_in(first):
        if any(len(result) != len(first) for result in results):
            raise op.transform.diverged(f"the number of results of {name} depends on a member's own data")
        return rebuild(first, [_combine(op, name, column, same, shared) for column in zip(*results, strict=True)])
    plain_value = first is None or isinstance(first, (int, float, complex, str, tuple, list, torch.dtype))
    if not plain_value or any(result != first for result in results):
        raise op.transform.diverged(f"{name} takes a member's own data to Python")
    return first


def opaque(op: Op, owner: Any, count: int | None = None) -> Any:
    """Run a custom autograd Function or scripted code for each member, since it may mix whatever it is given."""
    name = getattr(owner, "__name__", None) or getattr(owner, "name", "scripted code")
    if _torch.is_backward_hook(owner):
        raise op.transform.diverged("a module has a backward hook, which must see one member's gradients")
    op.transform.before_opaque(op, name)
    operands = {id(x): x for x in op.tensors()}
    count = count or count_of(*operands.values())
    rows: dict[int, Sequence[Tensor]] = {}
    for key, x in operands.items():
        if type(x) is Stacked:
            op.transform.protect(x)
            rows[key] = _rows(x)
        else:
            with torch.inference_mode(False):  # So that the copy counts writes.
                rows[key] = [x.clone()] * count
    before = [version_of(row[0]) for row in rows.values()]
    try:
        results = _in_turn(op, name, lambda index: of_member(op, index).run(lambda x: rows[id(x)][index]), count)
    except RuntimeError:
        if not _writes_to_copies(op, rows):
            raise
        before = []
    if before != [version_of(row[0]) for row in rows.values()]:
        raise op.transform.diverged(f"{name} writes to its arguments")
    if Stacked in map(type, tensors_in(results)):
        raise op.transform.diverged(f"{name} uses a member's tensor that is not among its arguments")
    op.transform.note_draws()
    if count > 1:
        note_fallback(name, "ran member by member")
    return _combine(op, name, results, {}, set())


def _writes_to_copies(op: Op, rows: dict[int, Sequence[Tensor]]) -> bool:
    """Whether code that has raised writes to its arguments. Autograd refuses that for rows, but not for copies."""
    copies = {key: row[0].detach().requires_grad_(row[0].requires_grad).clone() for key, row in rows.items()}
    with suspended(MEMBERS), suppress(RuntimeError):
        of_member(op, 0).run(lambda x: copies[id(x)])
    return any(map(version_of, copies.values()))


def only_member(result: Any) -> Any:
    """The plain result of `opaque` for a single member."""
    return map_operands(lambda x: x.stack[0], result)
