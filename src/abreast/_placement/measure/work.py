"""Records the work of a measured step, and which of its memory and work belongs to a piece of the batch.

To learn that, the step is measured a second time with its batch split over two slots. The profile then keeps the first
slot's half, scaled up to all the rows, so that the planner can scale it down to any share of them.
"""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from abreast import _torch
from abreast._ops.op import Op
from abreast._placement.plan.profile import CALLER, NEVER, Allocation, Meeting, Profile, Scope, Use, Work

#: Each tensor of a kernel or an operation, with the allocation that holds it.
Held = Sequence[tuple[Tensor, Allocation | None]]


@dataclass(slots=True, eq=False)
class _Site:
    """One operation of forward, and the autograd nodes that it makes."""

    #: The slot whose piece it works on, and whether that is all of its tensor, as in a loop over rows.
    slot: int | None = None
    is_alone: bool = False
    #: Whether it is in a region of the user's checkpoint.
    is_checkpointed: bool = False
    #: How many meetings came before it.
    meetings: int = 0
    #: By shape, the operands that have no rows and get a gradient.
    shared: dict[tuple[int, ...], Allocation] = field(default_factory=dict)
    #: Its work in forward, if it is a layer whose weight could be cut.
    layer_call: Work | None = None


def _shape(tensor: Tensor) -> tuple[int, ...]:
    """The same for a tensor and its transpose."""
    return () if tensor.is_nested else tuple(sorted(size for size in tensor.shape if size != 1))


def _size(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size() if tensor.layout == torch.strided else 0


def cuttable_weight(op: Op) -> Tensor | None:
    """The weight of `op`, if each of its parts along the first axis can do its share of `op` alone."""
    if op.func is F.embedding:
        return op["weight"] if op["max_norm"] is None and not op["sparse"] and not op["scale_grad_by_freq"] else None
    if op.func in (F.conv1d, F.conv2d, F.conv3d):
        return op["weight"] if op["groups"] == 1 else None
    return op["weight"] if op.func is F.linear and op["weight"].ndim == 2 else None


class WorkLog:
    """The tracer tells it of operations, the recorder of kernels, and a split transform of slots and meetings."""

    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        #: Whether the batch is split. Tensors on `meta` are then the split transform's own, and hold only shapes.
        self.is_split = False
        #: The rows of the first tensor that was split, and how many of those the first slot has.
        self.rows = self.first_rows = 0
        #: Whether the running rule has only tensors that are on one slot.
        self.is_alone = False
        self._slots: dict[Allocation, int] = {}
        self._fixed: set[Allocation] = set()  # A piece's, but of a size that does not depend on its rows.
        self._site: _Site | None = None
        self._sending: _Site | None = None
        self._nodes, self._sites = [0], [_Site()]  # The autograd nodes from each number on belong to each site.
        self._work: list[tuple[_Site, Work]] = []
        self._chained: set[int] = set()  # The layers that hand a tensor from slot to slot, as a loop over time does.
        self._turns = defaultdict[Hashable, list[Allocation]](list)  # What the turns of a loop over rows make alike.
        self._meetings, self._is_met = 0, True

    # What the split transform says

    @contextmanager
    def sending(self, slot: int | None, nbytes: int) -> Iterator[None]:
        """A block that moves rows to `slot`, or from all slots to the first replica."""
        outer, self._sending = self._sending, _Site(slot, meetings=self._meetings)
        first = len(self._work)
        try:
            yield
        finally:
            self._sending = outer
        if len(self._work) > first:
            work = self._work[-1][1]
            work.sent += nbytes
            if slot is None:
                self.profile.allocations.append(
                    Allocation(work.layer, nbytes, work.start, work.start + 1, scope=Scope.OTHER_ROWS)
                )

    def meet(self, now: int, operation: str = "", module: str = "") -> None:
        """From the next kernel on, no piece's work can begin before all have done what came earlier."""
        if not self._is_met:
            self._meetings, self._is_met = self._meetings + 1, True
            self.profile.meetings.append(Meeting(now + 1, operation, module))

    # What the tracer and the recorder say

    @contextmanager
    def operation(self, operands: Held, layer_call: Work | None) -> Iterator[None]:
        first_node = _torch.next_node_number()
        slots = [self._slots[x] for _, x in operands if x is not None and x in self._slots]
        site = self._sending or _Site(
            slots[0] if slots else None, self.is_alone and bool(slots), meetings=self._meetings
        )
        site = replace(site, layer_call=layer_call, shared={}, is_checkpointed=_torch.saved_tensor_hooks() is not None)
        for tensor, allocation in operands:
            if allocation is not None and tensor.requires_grad and allocation not in self._slots:
                site.shared[_shape(tensor)] = allocation
        self._site, first = site, len(self._work)
        try:
            yield
        finally:
            self._site = None
        if site.is_alone and len(set(slots)) > 1:
            self._chained.update(work.layer for _, work in self._work[first:])
        if _torch.next_node_number() > first_node:
            self._nodes += [first_node, _torch.next_node_number()]
            self._sites += [site, _Site(meetings=NEVER)]

    def _current(self) -> tuple[_Site, bool]:
        """The site of the running kernel, and whether that is one of an autograd node."""
        if self._site is not None or (node := _torch.running_node_number()) is None:
            return self._site or self._sites[0], False
        return self._sites[bisect.bisect(self._nodes, node) - 1], True

    def scoped(self, use: Use, is_gradient: bool = False) -> Use:
        """`use`, by the running operation, with the scope that its copy would have."""
        if self._sending is not None and self._sending.slot is None:
            use.scope = Scope.OWN_ROWS
        elif self._current()[0].slot is not None and use.allocation not in self._slots:
            use.scope, use.nbytes = Scope.REPLICA, 0 if self._sending else use.nbytes
            if is_gradient and use.nbytes < use.allocation.nbytes:  # Its own rows of a gathered tensor's gradient.
                use.scope, use.nbytes = Scope.ROWS, use.allocation.nbytes
        return use

    def kernel(
        self, now: int, layer: int, flops: int, operands: Held, results: Held, made: list[Allocation], is_idle: bool
    ) -> None:
        """Note a kernel, of whose `results` those in `made` are new. It `is_idle` if it only allocates them."""
        site, is_node = self._current()
        if is_node and site.meetings < self._meetings:  # Backward has gone past a meeting.
            self._meetings = site.meetings
            self.profile.meetings.append(Meeting(now))
        self._is_met &= site.slot is None or self._sending is not None
        for tensor, allocation in results:
            if allocation is not None and allocation in made:
                self._classify(site, is_node, tensor, allocation, operands, len(results) == 1)
        if is_idle:
            return
        last_site, work = self._work[-1] if self._work else (None, None)
        if work is None or last_site is not site or work.layer != layer or work.is_backward != is_node:
            work = Work(now, layer, is_backward=is_node)
            if (call := site.layer_call) is not None:
                work = replace(call, start=now, layer=layer, is_backward=is_node)
                call.saved_until = now + 1 if is_node else 0
            self._work.append((site, work))
            if site.is_checkpointed and site.slot == 0:
                self.profile.stops.append(now)
        work.kernels, work.flops = work.kernels + 1, work.flops + flops
        for tensor, allocation in (*operands, *results):
            has_rows = allocation in self._slots and allocation not in self._fixed
            if has_rows or (site.slot is None and not (allocation and allocation.weight)):
                work.row_bytes += _size(tensor)
            else:
                work.fixed_bytes += _size(tensor)
        if site.layer_call is not None and not is_node and results:
            site.layer_call.output_bytes = _size(results[0][0])

    def _classify(self, site: _Site, is_node: bool, tensor: Tensor, new: Allocation, read: Held, is_sole: bool) -> None:
        """Find out whether `new` is a piece's, and whether it is the like of a weight: a cast, or a gradient."""
        sources = [x for _, x in read if x is not None]
        like = site.shared.get(_shape(tensor)) if is_node else None
        if like is not None and is_sole and any(x is like or x.weight == like.weight != "" for x in sources):
            like = None  # It is the gradient of another operand, of the same shape by chance.
        if like is None and sources and all(x.weight == sources[0].weight != "" for x in sources):
            like = sources[0] if _shape(tensor) == _shape(read[0][0]) else None
        if like is not None:
            new.weight = like.weight
            # Autograd adds a gradient to the first in place unless that is a view, but never under a dispatch mode.
            if new.origin == "add.Tensor" and not _torch.is_view(read[0][0]):
                new.origin = "add_"
        if site.slot is None:
            return
        if sources and not is_node and not self._sending and all(x not in self._slots for x in sources):
            new.scope = Scope.REPLICA
            return
        self._slots[new] = site.slot
        if like is not None or (sources and all(x in self._fixed for x in sources)):
            self._fixed.add(new)
        elif site.is_alone and site.slot == 0:
            self._turns[new.layer, new.origin, new.nbytes, is_node].append(new)

    # The end

    def finish(self) -> None:
        """Give the profile its work. If the batch was split, keep one slot's memory, at the size of all rows."""
        profile, scale = self.profile, self.rows / max(self.first_rows, 1)
        looping = defaultdict[int, set[int | None]](set)
        for site, work in self._work:
            looping[work.layer].add(site.slot if site.slot is not None and site.is_alone else None)
        for site, work in self._work:
            if (call := site.layer_call) is not None:
                work.output_bytes, work.saved_until = call.output_bytes, call.saved_until
            if site.is_alone:
                is_spread = looping[work.layer] >= {0, 1} and work.layer not in self._chained
                work.runs = "loop" if is_spread else "chain"
            elif site.slot == 0:
                work = replace(work.scaled(scale), runs="pieces")
            elif site.slot is not None:
                continue
            if not (profile.work and profile.work[-1].absorb(work, profile.meetings)):
                profile.work.append(work)
        if self._slots:
            # A layer that only the last row reaches, as after `x[-1]`, has no twin on the first slot.
            on_first = {each.layer for each, slot in self._slots.items() if slot == 0}
            self._keep_one_slot({each for each, slot in self._slots.items() if slot and each.layer in on_first}, scale)

    def _keep_one_slot(self, dropped: set[Allocation], scale: float) -> None:
        profile = self.profile
        profile.rows, profile.allocations = self.rows, [each for each in profile.allocations if each not in dropped]
        saved = {use.allocation for use in profile.uses if use.keeps_alive and use.unpacked is not None}
        for alike in self._turns.values():  # What one turn frees before the next does not grow with the rows.
            if len(alike) > 1 and saved.isdisjoint(alike) and alike[0].end <= alike[-1].start:
                self._fixed.update(alike)
        for each in profile.allocations:
            if each in self._fixed:
                each.scope = Scope.PIECE
            elif self._slots.get(each) == 0:
                each.scope, each.nbytes = Scope.ROWS, round(each.nbytes * scale)
            elif each in self._slots or (each.layer, each.scope) == (CALLER, Scope.FIRST):
                each.scope = Scope.REPLICA
        is_kept = [use.allocation not in dropped for use in profile.uses]
        for use in profile.uses:
            if use.allocation.scope == Scope.ROWS:
                use.nbytes = round(use.nbytes * scale)
                if use.scope == Scope.OWN_ROWS:  # This copy is not kept for the rest of the call.
                    use.end, use.tensor = min(use.end, use.start + 1), -1 - use.tensor
                else:
                    use.scope = Scope.ROWS
            elif use.allocation.scope == Scope.PIECE:
                use.scope = Scope.PIECE
        moved = [0, *itertools.accumulate(is_kept)]
        profile.uses = list(itertools.compress(profile.uses, is_kept))
        for call in profile.calls:
            call.uses = range(moved[call.uses.start], moved[call.uses.stop])
