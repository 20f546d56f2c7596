"""What a training step asks of memory and compute, as plain numbers. Measuring makes it, and planning reads it.

Time is counted in kernels, and every span includes its start and not its end.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

#: Stands for a unit where memory belongs to the user's own code: the inputs, the results and the loss.
CALLER = -1
#: The end of a span that outlasts the step.
NEVER = 2**40

Kind = Literal["weight", "state", "activation"]


@dataclass(slots=True)
class Unit:
    """Weights that stay together, and the work that follows them. Units are numbered in order of first use."""

    names: list[str]
    flops: int = 0
    bytes_written: int = 0


@dataclass(slots=True)
class Block:
    """One allocation, on its unit's device. Its span leaves out the time for which only loans keep it."""

    unit: int
    nbytes: int
    start: int
    end: int = NEVER
    kind: Kind = "activation"  # Gradients of weights and all of the optimizer's memory are "state".
    origin: str = ""  # The kernel that made it.
    replayable: bool = False


@dataclass(slots=True)
class Loan:
    """A unit's use of a block. On another device that takes a copy, which loans with the same `tensor` share."""

    block: int
    unit: int
    tensor: int
    nbytes: int
    start: int
    end: int = NEVER
    keeps: bool = False  # On the block's own device, whether the block must last until `end`.
    needed: int | None = None  # For a tensor saved for backward: when backward first reads it.
    replayable: bool = False


@dataclass(slots=True)
class Region:
    """One call of a module: the blocks and loans that it made."""

    name: str
    blocks: range
    loans: range


@dataclass
class Profile:
    """One step of one model on one batch."""

    units: list[Unit] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)
    loans: list[Loan] = field(default_factory=list)
    regions: list[Region] = field(default_factory=list)
    #: Whether a result had a gradient, so that backward was measured.
    has_backward: bool = False
    #: How many groups of weights the step left untouched, and whether it drew numbers that may have decided that.
    unused: int = 0
    is_random: bool = False


def _at(rows: float, first: tuple[int, int], second: tuple[int, int]) -> int:
    """A size for `rows`, from its (rows, size) in two runs: constant or square if it was, or else in proportion.

    A line through the two points would magnify noise, where sizes depend on the data.
    """
    is_square = first[1] * second[0] ** 2 == second[1] * first[0] ** 2  # As where each row meets every other.
    return second[1] if first[1] == second[1] else round(second[1] * (rows / second[0]) ** (1 + is_square))


def rescaled(small: tuple[int, Profile], large: tuple[int, Profile], rows: int) -> Profile:
    """The profile for a batch of `rows`, from those of two other batches, each given as (rows, profile)."""

    def grouped(profile: Profile) -> dict[Hashable, list[Block]]:
        groups: dict[Hashable, list[Block]] = defaultdict(list)
        for block in profile.blocks:
            owner = None if block.unit == CALLER else tuple(profile.units[block.unit].names[:1])
            groups[owner, block.kind, block.origin].append(block)
        return groups

    (few, before), (many, profile) = small, large
    earlier, sizes = grouped(before), {}
    weights = {(block.unit, block.nbytes) for block in profile.blocks if block.kind == "weight"}
    for key, blocks in grouped(profile).items():
        twins: Sequence[Block] = earlier.get(key, ())
        for index, block in enumerate(blocks):
            if len(twins) == len(blocks):
                size = twins[index].nbytes
            else:  # A loop over samples, or a path that the data chose. All but the weights' gradients grow.
                size = block.nbytes if (block.unit, block.nbytes) in weights else 0
            sizes[id(block)] = (
                _at(rows, (few, size), (many, block.nbytes)) if block.kind == "activation" else block.nbytes
            )
    blocks = [replace(block, nbytes=sizes[id(block)]) for block in profile.blocks]
    loans = [
        replace(loan, nbytes=loan.nbytes * blocks[loan.block].nbytes // max(profile.blocks[loan.block].nbytes, 1))
        for loan in profile.loans
    ]
    units = [Unit(u.names, u.flops * rows // many, u.bytes_written * rows // many) for u in profile.units]
    return replace(profile, units=units, blocks=blocks, loans=loans)
