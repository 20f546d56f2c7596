"""Which members took no part in a stacked gradient, where a lone member's gradient would be None.

Their rows are zero, but so may a true gradient be. So the host keeps a record for each parameter that has ever had
such a gradient: backward notes the members that it reaches, and any other use of the parameter counts for all.

Only the rows themselves travel between ranks. So an absent member's row is negative zero, the one value that an
all-reduce leaves as it is only if every rank has it.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Collection, Container, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from abreast import _torch
from abreast._devices import CPU
from abreast._stacked import few_rows, sources
from abreast._stacked.constants import constant
from abreast._stacked.few_rows import ABSENT as ABSENT
from abreast._state.contents import Closed

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
# By a parameter's id.
_records: dict[int, _Record] = {}
_entrances = WeakIdKeyDictionary()
_lock = threading.Lock()


class _Record(Closed):
    """The members that have a gradient in `parameter.grad`. It must not keep the parameter alive."""

    def __init__(self, parameter: Tensor) -> None:
        self.members: set[int] = set()
        #: Those of them that `autograd.grad` has also reached each time since. The user may have assigned its result.
        self.certain: set[int] = set()
        #: The gradient that `members` is known to describe. Another was assigned by hand, or came before this record.
        self.grad: weakref.ref[Tensor] | None = None
        #: The gradient that is on its way from some members, and those members.
        self.coming: tuple[Tensor, set[int]] | None = None
        #: A backward pass, and the members whose results it has started from, where it may have left some out.
        self.expected: tuple[int, set[int]] | None = None
        self.memory, self._added = few_rows.Memory(), list[int]()
        self._parameter, self._known, self._stays_sealed = weakref.ref(parameter), False, False
        weakref.finalize(parameter, _records.pop, id(parameter), None).atexit = False
        with _torch.no_interception():  # A transform below would take these hooks for the model's, and may refuse them.
            _torch.register_first_hook(parameter, unserializable_hook(lambda grad: self._before(grad)))
            parameter.register_post_accumulate_grad_hook(self._after)

    def describes(self, grad: Tensor | None) -> bool:
        return self.grad is not None and self.grad() is grad

    def expect(self, members: Iterable[int]) -> None:
        if self.expected is None or self.expected[0] != _torch.backward_task():
            self.expected = _torch.backward_task(), set()
        self.expected[1].update(members)

    def known_in(self, grad: Tensor | None) -> set[int]:
        """The members that have a gradient in `grad`, which is the parameter's, whatever their rows hold."""
        return self.members if self.describes(grad) else self.certain

    def _before(self, grad: Tensor | None) -> Tensor | None:
        coming, self.coming = self.coming, None
        parameter: Any = self._parameter()
        if grad is None or parameter is None:
            return None
        # Autograd cannot add to a tensor that `coming` holds, so a sum with any other gradient is a new tensor.
        is_ours = coming is not None and coming[0] is grad
        members = coming[1] if coming is not None and is_ours else set(range(grad.shape[0]))
        if not is_ours and self.expected is not None and self.expected[0] == _torch.backward_task():
            members = self.expected[1]
        self._stays_sealed = is_ours and grad.is_sparse and self.memory.holds(parameter.grad)
        if len(members) == grad.shape[0]:
            self.memory.release()
        self._known = parameter.grad is None or self.describes(parameter.grad)
        if parameter.grad is None:
            self.members = members
        elif _torch.is_accumulating():
            self.members = self.known_in(parameter.grad) | members
        self.certain = self.certain & members
        # Only the rows can tell who has a gradient in what `autograd.grad` returns.
        return None if is_ours or grad.layout != torch.strided or _torch.is_accumulating() else unmarked(grad)

    def _after(self, parameter: Tensor) -> None:
        self.grad = weakref.ref(parameter.grad) if self._known and parameter.grad is not None else None
        self.certain = self.members
        if self._stays_sealed:
            self.memory.seal(tuple(sorted({*self.memory.rows, *self._added})))
            self._stays_sealed = False

    def gradient(self, parameter: Tensor, pieces: list[few_rows.Piece], shape: torch.Size) -> Tensor:
        """What backward gives `parameter`, where only `pieces` have reached it."""
        if torch.is_grad_enabled() or _among_ranks():
            return few_rows.spread(pieces, shape)
        if parameter.grad is None or not self.memory.holds(parameter.grad):
            return self.memory.gradient(pieces, shape)
        # A hook of the user's, or the caller of `autograd.grad`, must be given a dense tensor.
        is_unseen = len(_torch.hooks_of(parameter)) == 2 and _torch.will_accumulate(parameter)
        self._added = [row for rows, _ in pieces for row in rows]
        is_sparse = is_unseen and self.describes(parameter.grad) and few_rows.runs_as_written(pieces[0][1])
        return (few_rows.as_sparse if is_sparse else few_rows.spread)(pieces, shape)


def _among_ranks() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _record_of(parameter: Tensor) -> _Record:
    if (record := _records.get(id(parameter))) is None:
        record = _records[id(parameter)] = _Record(parameter)
    return record


class _Entrance(torch.autograd.Function):
    """The one node through which all turns of the members reach a stack, so that their gradients arrive as one."""

    @staticmethod
    def forward(ctx: Any, stack: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        begin(ctx, stack)
        return stack.data

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Tensor | None:
        members, ctx.members = ctx.members, set()
        return passed_on(ctx, members, grad)


def begin(ctx: Any, stack: Tensor) -> None:
    """In the forward of a Function that uses only some rows of `stack`. Its backward ends with `passed_on`."""
    ctx.stack, ctx.shape, ctx.members = stack, stack.shape, set()
    ctx.sources = sources.join(ctx, stack) if stack.is_leaf else None


def passed_on(ctx: Any, members: Collection[int], grad: Tensor | None, rows: few_rows.Rows = ()) -> Tensor | None:
    """What that backward returns for the stack. `grad` is of `members`, and has all N rows, or else just `rows`."""
    stack, shape = ctx.stack, ctx.shape
    if ctx.sources is None:
        reached(stack, members if grad is not None else ())
        return few_rows.spread([(rows, grad)], shape) if rows and grad is not None else grad
    if not (shares := ctx.sources.collect(ctx, None if grad is None else (members, rows, grad))):
        return None
    reaching, pieces = set(), []
    for own, its_rows, its_grad in shares:
        reaching.update(own)
        pieces += [(its_rows, its_grad)] if its_rows else []
    if len(pieces) == len(shares) and len(reaching) < shape[0]:
        whole = _record_of(stack).gradient(stack, pieces, shape)
    else:
        grads = [share[2] for share in shares if not share[1]] + ([few_rows.spread(pieces, shape)] if pieces else [])
        whole = functools.reduce(Tensor.add, grads)
    if len(reaching) < shape[0] or id(stack) in _records:
        _record_of(stack).coming = whole, reaching
    return whole


def entrance(stack: Tensor) -> Tensor:
    """What a Function that hands out the rows of `stack` takes in its place. Its backward calls `reached`."""
    if not (stack.is_leaf and stack.requires_grad):
        return stack
    with _lock:
        found = _entrances[stack]() if stack in _entrances else None
        if found is None or not found.is_set_to(stack):
            found = _Entrance.apply(stack)
            _entrances[stack] = weakref.ref(found)
    return found


def counts_members(stack: Tensor) -> bool:
    """Whether the node that made `stack` wants to know which members its gradient is of."""
    return isinstance(getattr(stack.grad_fn, "members", None), set)


def counter_of(stack: Tensor) -> Callable[[Iterable[int]], None] | None:
    """What to tell, in backward, which members the gradient of `stack` is of."""
    if counts_members(stack):
        return functools.partial(_count, stack.grad_fn)
    return _record_of(stack).expect if isinstance(stack, torch.nn.Parameter) and stack.requires_grad else None


def _count(node: Any, members: Iterable[int]) -> None:
    node.members.update(members)


def reached(stack: Any, members: Iterable[int]) -> None:
    """In a Function's backward: say that the gradient which it gives `stack` is of these members."""
    if stack is not None and counts_members(stack):
        stack.grad_fn.members.update(members)


def unmarked(grad: Tensor) -> Tensor:
    """`grad` with any negative zero made positive, for members that did take part."""
    is_quick = grad.is_cpu and grad.ndim and _torch.is_bare(grad)  # Torch takes longer to wrap a number than to add it.
    return grad + (constant((0.0,), CPU, grad.dtype) if is_quick else 0.0)


def only_of(grad: Tensor, members: Container[int]) -> Tensor:
    """`unmarked` for these members. The zeros of the others, who took no part, are marked."""
    mask = constant(tuple(row in members for row in range(len(grad))), grad.device, torch.bool)
    return torch.where(mask.view(-1, *[1] * (grad.ndim - 1)) | (grad != 0), unmarked(grad), ABSENT)


def set_present(parameter: Tensor, members: Iterable[int]) -> None:
    """Note that just these members have a gradient in `parameter.grad`, which was not made by backward."""
    members = set(members)
    if parameter.grad is not None and parameter.requires_grad and (id(parameter) in _records or members):
        record = _record_of(parameter)
        record.members, record.certain, record.grad = members, members, weakref.ref(parameter.grad)


def give_empty_gradient(parameter: Tensor) -> None:
    """Give `parameter` a `.grad` in which no member has a gradient."""
    parameter.grad = torch.full_like(parameter, ABSENT)
    _record_of(parameter)
    set_present(parameter, ())


def forget(parameter: Tensor) -> None:
    """Let go of what was kept for the rows that `parameter` has had until now."""
    _entrances.pop(parameter, None)
    sources.forget(parameter)
    if (record := _records.get(id(parameter))) is not None:
        record.members, record.certain, record.grad = set(), set(), None
        record.memory.release()


def sealed(parameter: Tensor) -> tuple[few_rows.Memory, set[int]] | None:
    """The memory of `parameter.grad` and the members that have a gradient, if the host knows those for certain."""
    record = _records.get(id(parameter))
    if record is None or not record.describes(grad := parameter.grad) or not record.memory.holds(grad):
        return None
    return record.memory, record.members


def recorded_members(parameter: Tensor) -> set[int] | None:
    """What `set_present` would need to be told. None if no gradient of this parameter has ever lacked a member."""
    return set(record.known_in(parameter.grad)) if (record := _records.get(id(parameter))) is not None else None


def anyone_absent(among: Container[int] | None = None) -> bool:
    """Whether the gradient of any living parameter, or of one whose id is `among` these, may lack a member."""
    return bool(_records) if among is None else any(key in among for key in list(_records))


def present(parameter: Tensor, grad: Tensor) -> Tensor | None:
    """[N]: which members have a gradient. None if all must have."""
    record = _records.get(id(parameter))
    if record is None or not grad.numel() or len(members := record.known_in(parameter.grad)) >= len(grad):
        return None
    rows = grad.reshape(len(grad), -1)
    if record.describes(parameter.grad) and (record.expected is not None or not _among_ranks()):
        filled = rows.any(1)  # The user's own code may have given it one since.
    else:  # As an integer, negative zero is the least there is.
        bits = rows.view(_INTEGERS[grad.element_size()])
        filled = bits.amax(1) != torch.iinfo(bits.dtype).min
    return filled | constant(tuple(index in members for index in range(len(grad))), grad.device, torch.bool)
