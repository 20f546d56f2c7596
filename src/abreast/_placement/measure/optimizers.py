"""What an optimizer keeps for each parameter, and needs during its step."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from abreast._devices import CPU
from abreast._placement.measure.allocations import Ledger
from abreast._placement.measure.dry_tensor import NeedsData, Phantoms
from abreast._placement.plan.profile import NEVER, Block, Profile

MakeOptimizer = Callable[[list[Any]], torch.optim.Optimizer]


class _Needs(NamedTuple):
    state: list[int]
    temporary: int
    all_at_once: bool  # Whether every parameter's temporaries are alive together.


def _peak(blocks: Iterable[Block]) -> int:
    changes = sorted(change for b in blocks for change in ((b.start, b.nbytes), (b.end, -b.nbytes)))
    peak = level = 0
    for _, nbytes in changes:
        level += nbytes
        peak = max(peak, level)
    return peak


def _watch(make: MakeOptimizer, like: Tensor, device: torch.device, on_accelerator: bool, dry: bool) -> _Needs:
    ledger = Ledger(device, Phantoms() if dry else None)
    with ledger:
        with ledger.unrecorded():
            parameter = nn.Parameter(torch.ones(like.shape, dtype=like.dtype, device=device))
            parameter.grad = torch.ones_like(parameter)
        for tensor in (parameter, parameter.grad):
            ledger.add(tensor, -1, "weight")
        optimizer = make([parameter])
        if not isinstance(optimizer, torch.optim.Optimizer) or any(
            each is not parameter for group in optimizer.param_groups for each in group["params"]
        ):
            raise TypeError(
                f"optimizer must build an optimizer from the parameters that it is given, but {make!r} did not. "
                "Pass a class, or something like functools.partial(torch.optim.SGD, momentum=0.9)."
            )
        for group in optimizer.param_groups:
            # Torch's default on accelerators, which it does not apply to a stand-in.
            if on_accelerator and group.get("foreach", False) is None and not group.get("fused"):
                group["foreach"] = True
        optimizer.step(lambda: torch.zeros((), device=CPU).item())
    blocks = [block for block in ledger.close().blocks if block.kind != "weight"]
    # Step counts stay on the CPU.
    state = [block.nbytes for block in blocks if block.end == NEVER and (block.nbytes > 8 or like.numel() < 3)]
    all_at_once = any(block.origin.startswith("_foreach") for block in blocks)
    return _Needs(state, _peak(block for block in blocks if block.end != NEVER and block.nbytes > 8), all_at_once)


def add_optimizer(
    profile: Profile,
    parameters: Mapping[int, Tensor],
    make: MakeOptimizer,
    start: int,
    device: torch.device,
    on_accelerator: bool,
) -> None:
    """Add the state and the step of an optimizer over `parameters`, given by block, to a step that ends at `start`."""
    seen: dict[Hashable, _Needs] = {}
    for turn, (block, parameter) in enumerate(parameters.items(), 1):
        key = parameter.shape, parameter.dtype
        if key not in seen:
            try:
                seen[key] = _watch(make, parameter, device, on_accelerator, dry=True)
            except NeedsData:
                seen[key] = _watch(make, parameter, CPU, on_accelerator, dry=False)
        needs, unit = seen[key], profile.blocks[block].unit
        profile.blocks += [Block(unit, nbytes, 0, kind="state") for nbytes in needs.state]
        when = start if needs.all_at_once else start + turn
        profile.blocks.append(Block(unit, needs.temporary, when, when + 1, kind="state"))
