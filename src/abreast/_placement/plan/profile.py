"""What a training step needs of memory and compute, as plain numbers. Measuring makes it, and planning reads it.

Time is counted in kernels. A span includes its start and not its end.
"""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Literal, NamedTuple

#: The layer number for memory that belongs to the user's own code: the inputs, the results and the loss.
CALLER = -1
#: The layer number for memory that is on every device, because a weight is cut.
EVERYWHERE = -2
#: The end of a span that outlasts the step.
NEVER = 2**40

Kind = Literal["weight", "state", "activation"]


class Scope(IntEnum):
    """How much of some memory a device has, when the batch is in pieces or a weight is cut."""

    #: All of it, on the first replica. The others have none.
    FIRST = 0
    #: All of it, on every replica.
    REPLICA = 1
    #: Each piece of the batch has its share of the rows.
    ROWS = 2
    #: Each piece of the batch has one of this size, as with its part of the sum that is a weight's gradient.
    PIECE = 3
    #: Each device has its share of a cut weight.
    CUT = 4
    #: Where a tensor is gathered, all at once: the rows of that replica's pieces, and those of the other replicas.
    OWN_ROWS = 5
    OTHER_ROWS = 6
    #: All of it, on every replica that adds up the gradients of a later one.
    SUMMING = 7


@dataclass(slots=True)
class Layer:
    """Weights that stay on one device, and the work that follows them. Layers are numbered in order of first use."""

    names: list[str]
    flops: int = 0
    bytes_written: int = 0


@dataclass(slots=True, eq=False)
class Allocation:
    """One storage, on its layer's device. It may last beyond `end`, if a `Use` keeps it alive."""

    layer: int
    nbytes: int
    start: int
    end: int = NEVER
    kind: Kind = "activation"  # Gradients of weights and all of the optimizer's memory are "state".
    origin: str = ""  # The kernel that made it.
    replayable: bool = False  # Whether recomputation could make it again.
    scope: Scope = Scope.FIRST
    weight: str = ""  # The name of the weight that it holds, or whose cast, gradient or optimizer state it holds.

    @property
    def is_fixed(self) -> bool:
        """Whether it is there between steps: a weight, its gradient or the optimizer's state."""
        return self.kind != "activation" and self.end == NEVER


@dataclass(slots=True)
class Use:
    """A layer reads a tensor, or saves it for backward. If the layer is on another device, it needs a copy there."""

    allocation: Allocation
    layer: int
    nbytes: int
    start: int
    end: int = NEVER
    tensor: int = field(default_factory=itertools.count().__next__)  # Uses of one tensor share a copy.
    keeps_alive: bool = False  # On the allocation's own device, whether it must last until `end`.
    unpacked: int | None = None  # For a tensor saved for backward: when backward first reads it.
    replayable: bool = False
    scope: Scope = Scope.FIRST  # That of the copy.


class Meeting(NamedTuple):
    """From `time` on, no piece of the batch can go on until all have got there. Only those of forward have names."""

    time: int
    operation: str = ""
    module: str = ""


@dataclass(slots=True)
class Work:
    """Kernels that one layer runs in a row, from the time `start`. The amounts are for the whole batch."""

    start: int
    layer: int
    #: "pieces" runs on each piece of the batch, and "whole" once. The others are in a loop over rows, whose turns are
    #: independent in a "loop", and wait for each other in a "chain".
    runs: Literal["whole", "pieces", "loop", "chain"] = "whole"
    is_backward: bool = False
    kernels: int = 0
    flops: int = 0
    #: The bytes that it reads and writes: those that grow with the rows, and those that do not.
    row_bytes: int = 0
    fixed_bytes: int = 0
    #: The bytes that it scatters over the replicas, or gathers from them.
    sent: int = 0
    #: If it is one call of a layer that could be cut, or an optimizer's step: the weight's name.
    weight: str = ""
    #: For such a call: the sizes of its input and result, and until when backward needs the input.
    input_bytes: int = 0
    output_bytes: int = 0
    saved_until: int = 0
    #: Whether each part of a cut weight would give a result of the full size, as those of an embedding do.
    is_lookup: bool = False

    def scaled(self, factor: float) -> Work:
        """The same work on `factor` times the rows."""
        names = "flops", "row_bytes", "sent", "input_bytes", "output_bytes"
        return replace(self, **{name: round(getattr(self, name) * factor) for name in names})

    def absorb(self, later: Work, meetings: Sequence[Meeting]) -> bool:
        """Add `later` to this, and return True, unless the planner has to tell them apart."""
        if (self.layer, self.runs, self.is_backward) != (later.layer, later.runs, later.is_backward):
            return False
        first, second = (bisect.bisect(meetings, work.start, key=lambda each: each.time) for work in (self, later))
        if self.weight or later.weight or self.sent or later.sent or first != second:
            return False
        for name in ("kernels", "flops", "row_bytes", "fixed_bytes"):
            setattr(self, name, getattr(self, name) + getattr(later, name))
        return True


@dataclass(slots=True)
class ModuleCall:
    """One call of a module: the times of its kernels, and the positions of its uses in `Profile.uses`."""

    name: str
    times: range
    uses: range


@dataclass
class Profile:
    """One step of one model on one batch."""

    layers: list[Layer] = field(default_factory=list)
    allocations: list[Allocation] = field(default_factory=list)
    uses: list[Use] = field(default_factory=list)
    calls: list[ModuleCall] = field(default_factory=list)
    #: Whether a result had a gradient, so that backward was measured.
    has_backward: bool = False
    #: How many groups of weights the step did not use, and whether it drew numbers that may have decided that.
    unused: int = 0
    is_random: bool = False
    #: The call as text, such as "training Net([32, 128])", and the number of elements in its arguments.
    made_for: str = ""
    input_elements: int = 0
    work: list[Work] = field(default_factory=list)
    #: The times of backward.
    backward: range = range(0)
    #: For each weight that could be cut, the length of its first axis; and those that are cut.
    cuttable: dict[str, int] = field(default_factory=dict)
    cut: frozenset[str] = frozenset()
    #: What the optimizer's step needs if any weight is cut. Torch then takes the parameters one at a time.
    step_if_cut: list[Allocation] = field(default_factory=list)
    #: The same step with its batch in pieces, if that was measured. Only it has `rows` to split, and `meetings`.
    in_pieces: Profile | None = None
    not_in_pieces: str = ""  # The error, if that failed.
    rows: int = 0
    meetings: list[Meeting] = field(default_factory=list)
    #: More times at which the pieces wait for each other, but only in a model's first call, as in a checkpoint.
    stops: list[int] = field(default_factory=list)

    def spans(self) -> list[int]:
        """The times that cut the step into spans, in each of which the pieces of the batch take turns."""
        return sorted({*(each.time for each in self.meetings), self.backward.start, self.backward.stop})

    def skips(self) -> Iterator[Use]:
        """The uses of pieces, and of their gradients, that skip layers. These travel from each stage to the next."""
        for use in self.uses:
            if use.scope == Scope.ROWS and CALLER not in (use.layer, (used := use.allocation).layer):
                if use.start == used.start and use.start in self.backward:
                    is_skip = use.layer < used.layer - 1
                else:  # Arguments, which are there before the first meeting, are sent ahead.
                    is_skip = use.layer > used.layer + 1 and not use.keeps_alive and used.start >= self.meetings[0].time
                yield from [use] * is_skip


def rescaled(small: Profile, few: int, large: Profile, many: int, rows: int) -> Profile:
    """The profile for a batch of `rows`, from `small`, which had `few` rows, and `large`, which had `many`."""

    def grouped(profile: Profile) -> dict[Hashable, list[Allocation]]:
        groups = defaultdict[Hashable, list[Allocation]](list)
        for each in profile.allocations:
            owner = None if each.layer == CALLER else tuple(profile.layers[each.layer].names[:1])
            groups[owner, each.kind, each.origin, bool(each.weight)].append(each)
        return groups

    def scaled(allocation: Allocation, smaller: int) -> Allocation:
        # Take a size to be constant, linear or quadratic in the rows. A fitted line would magnify chance differences.
        if allocation.kind != "activation" or allocation.weight or smaller == allocation.nbytes:
            return allocation
        is_square = smaller * many**2 == allocation.nbytes * few**2  # As for a matrix of all pairs of rows.
        return replace(allocation, nbytes=round(allocation.nbytes * (rows / many) ** (1 + is_square)))

    earlier, new = grouped(small), dict[Allocation, Allocation]()
    weights = {(each.layer, each.nbytes) for each in large.allocations if each.kind == "weight"}
    for key, group in grouped(large).items():
        sizes = [each.nbytes for each in earlier[key]]
        if len(sizes) != len(group):  # The runs differ, as with a loop over rows. So scale all but the gradients.
            sizes = [each.nbytes if (each.layer, each.nbytes) in weights else 0 for each in group]
        new.update(zip(group, map(scaled, group, sizes), strict=True))

    def scaled_use(use: Use) -> Use:
        old = use.allocation
        return replace(use, allocation=new[old], nbytes=use.nbytes * new[old].nbytes // max(old.nbytes, 1))

    layers = [Layer(x.names, x.flops * rows // many, x.bytes_written * rows // many) for x in large.layers]
    return replace(
        large,
        layers=layers,
        allocations=list(new.values()),
        uses=list(map(scaled_use, large.uses)),
        work=[work.scaled(rows / many) for work in large.work],
        in_pieces=large.in_pieces and rescaled(small.in_pieces or small, few, large.in_pieces, many, rows),
        rows=large.rows * rows // many,
    )
