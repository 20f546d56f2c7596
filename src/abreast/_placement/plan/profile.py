"""What a training step needs of memory and compute, as plain numbers. Measuring makes it, and planning reads it.

Time is counted in kernels. A span includes its start and not its end.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Literal

#: The layer number for memory that belongs to the user's own code: the inputs, the results and the loss.
CALLER = -1
#: The end of a span that outlasts the step.
NEVER = 2**40

Kind = Literal["weight", "state", "activation"]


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


def rescaled(small: Profile, few: int, large: Profile, many: int, rows: int) -> Profile:
    """The profile for a batch of `rows`, from `small`, which had `few` rows, and `large`, which had `many`."""

    def grouped(profile: Profile) -> dict[Hashable, list[Allocation]]:
        groups = defaultdict[Hashable, list[Allocation]](list)
        for each in profile.allocations:
            owner = None if each.layer == CALLER else tuple(profile.layers[each.layer].names[:1])
            groups[owner, each.kind, each.origin].append(each)
        return groups

    def scaled(allocation: Allocation, smaller: int) -> Allocation:
        # Take a size to be constant, linear or quadratic in the rows. A fitted line would magnify chance differences.
        if allocation.kind != "activation" or smaller == allocation.nbytes:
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
    return replace(large, layers=layers, allocations=list(new.values()), uses=list(map(scaled_use, large.uses)))
