"""The devices that a plan is for: their memory, their speeds, and the ways to arrange them."""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import torch

from abreast._placement.plan.sizes import format_size

#: A row for each replica, with a device for each stage.
Grid = tuple[tuple[torch.device, ...], ...]

#: How fast a CPU is, against an accelerator.
CPU_SPEED = 0.02
# The largest device gets at most so many parts of a cut weight.
_MOST_PARTS = 8


@dataclass(frozen=True)
class Speeds:
    """Orders of magnitude for 12 GB cards on PCIe 4, in float32. Nothing measures them."""

    #: For each second: the FLOPs of products, the bytes that kernels read and write, the bytes sent between two
    #: devices, and the kernels that the host launches.
    flops: float = 10e12
    memory: float = 400e9
    link: float = 25e9
    kernels: float = 100e3

    @classmethod
    def of(cls, given: Mapping[str, Any] | None) -> Speeds:
        """The user's `speeds`, checked."""
        names = [each.name for each in fields(cls)]
        if given is not None and (not isinstance(given, Mapping) or not given.keys() <= set(names)):
            raise ValueError(f"speeds maps some of {names} to numbers, as in {{'link': 300e9}}, but got {given!r}.")
        for name, speed in (given or {}).items():
            if isinstance(speed, bool) or not isinstance(speed, numbers.Real) or not float(speed) >= 1:
                raise ValueError(
                    f"speeds[{name!r}] counts what is done in a second, so it is a number such as "
                    f"{getattr(cls, name):.0e}, but got {speed!r}."
                )
        return cls(**(given or {}))

    def __str__(self) -> str:
        memory, link = (f"{format_size(x)}/s" if math.isfinite(x) else "no limit" for x in (self.memory, self.link))
        return f"{self.flops / 1e12:.3g} TFLOP/s, memory at {memory}, links at {link}, {self.kernels:,.0f} kernels/s"


@dataclass(frozen=True)
class Machine:
    """Each device's memory in bytes, in order, and the share of it to leave free. Results go to `caller`."""

    budgets: Mapping[torch.device, int]
    headroom: float
    caller: torch.device | None
    speeds: Speeds = field(default_factory=Speeds)

    def usable(self, device: torch.device) -> float:
        return self.budgets[device] * (1 - self.headroom)

    def fastest(self, count: int = 1) -> tuple[torch.device, ...]:
        """The accelerators, or all the devices if there are fewer than `count` of those."""
        accelerators = tuple(device for device in self.budgets if device.type != "cpu")
        return accelerators if len(accelerators) >= count else tuple(self.budgets)

    def _by_size(self, devices: Sequence[torch.device], down: bool) -> tuple[torch.device, ...]:
        return tuple(sorted(devices, key=self.budgets.__getitem__, reverse=down))

    def grids(self, replicas: int, stages: int | None) -> Iterator[Grid]:
        """Arrangements to try, with `stages` or else as many as can be. The CPU comes last, if nothing else fits."""
        if replicas == 1 and stages is None:
            for devices in dict.fromkeys([self.fastest(), tuple(self.budgets)]):
                orders = [devices, self._by_size(devices, True), self._by_size(devices, False)]
                yield from ((order,) for order in dict.fromkeys(orders))
            return
        devices = self.fastest(replicas)
        stages = stages or max(len(devices) // replicas, 1)
        given = tuple(itertools.islice(itertools.cycle(devices), replicas * stages))
        found = [tuple(given[start : start + stages] for start in range(0, len(given), stages))]
        if len(set(map(self.budgets.get, devices))) > 1 and len(devices) >= len(given):
            # A stage gets devices of a size, of which the first replica, with the optimizer's state, has the largest.
            largest = self._by_size(devices, True)[: len(given)]
            rows = [largest[replica::replicas] for replica in range(replicas)]
            found += [tuple(rows), tuple(row[::-1] for row in rows)]
        yield from dict.fromkeys(found)

    @cached_property
    def parts(self) -> tuple[torch.device, ...]:
        """The device of each equal part of a cut weight, by the devices' memory. Empty if there is only one device."""
        devices = self.fastest(2)
        largest = max(1, *map(self.budgets.__getitem__, devices))
        counts = {device: round(_MOST_PARTS * self.budgets[device] / largest) for device in devices}
        common = math.gcd(*counts.values()) or 1
        parts = tuple(device for device, count in counts.items() for _ in range(count // common))
        return parts if len(set(parts)) > 1 else ()
