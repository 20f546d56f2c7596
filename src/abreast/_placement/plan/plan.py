"""`Plan`: which part of a model lives on which device."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any

import torch

from abreast._devices import Device, as_device
from abreast._placement.plan import planfile, table
from abreast._placement.plan.estimate import Estimate, Timing
from abreast._placement.plan.layout import Layout, checked_layout


class ByDevice(dict[str, int]):
    """Numbers by device name, which may be looked up by any spelling of the device."""

    def __getitem__(self, device: Device) -> int:
        return super().__getitem__(str(as_device(device, present=False)))

    def __contains__(self, device: Any) -> bool:
        return super().__contains__(str(as_device(device, present=False)))

    def get(self, device: Device, default: Any = None) -> Any:
        return self[device] if device in self else default  # noqa: SIM401


class Plan:
    """Which part of a model lives on which device. `abreast.plan` makes one, or you can write it by hand.

    Args:
        placement: Maps the name of a module, parameter or buffer to its device, as in `{"encoder": 0, "head": "cpu"}`.
            A name covers all below it, the longest name wins, and `""` is the whole model. List the names in the order
            in which they run.
        recompute: Names of modules that keep only their inputs for backward, and compute the rest again.
        replica_devices: A list of devices for each copy of the stages, as in `[[0, 1], [2, 3]]`. The first list has
            the devices of `placement`, and each other list has a device for each of those.
        microbatches: Into how many parts each replica splits its rows.
        cuts: Maps the name of a weight to the devices that hold equal parts of its first axis, as in
            `{"head.weight": [0, 1]}`. A device that is listed twice holds two parts. Replicas share a cut weight.
    """

    def __init__(
        self,
        placement: Mapping[str, Device],
        *,
        recompute: Iterable[str] = (),
        replica_devices: Iterable[Iterable[Device]] = (),
        microbatches: int = 1,
        cuts: Mapping[str, Iterable[Device]] | None = None,
    ) -> None:
        self._layout = checked_layout(placement, recompute, replica_devices, microbatches, cuts)
        self._estimate: Estimate | None = None
        self._timing: Timing | None = None

    @classmethod
    def _of(cls, layout: Layout, estimate: Estimate | None = None, timing: Timing | None = None) -> Plan:
        plan = cls.__new__(cls)
        plan._layout, plan._estimate, plan._timing = layout, estimate, timing
        return plan

    @property
    def placement(self) -> Mapping[str, torch.device]:
        """The device of each name. To edit it, make a new plan: `Plan({**plan.placement, "head": "cpu"})`."""
        return MappingProxyType(self._layout.placement)

    @property
    def recompute(self) -> tuple[str, ...]:
        """The modules that are computed again in backward."""
        return self._layout.recompute

    @property
    def devices(self) -> list[torch.device]:
        """The devices of the first replica's stages, in the order in which the model reaches them."""
        return list(self._layout.stages)

    @property
    def replica_devices(self) -> list[list[torch.device]]:
        """For each replica, the device of each stage. The first list is `devices`."""
        return list(map(list, self._layout.replica_devices))

    @property
    def replicas(self) -> int:
        """How many copies of the stages there are."""
        return len(self._layout.replica_devices)

    @property
    def microbatches(self) -> int:
        """Into how many parts each replica splits its rows."""
        return self._layout.microbatches

    @property
    def cuts(self) -> Mapping[str, tuple[torch.device, ...]]:
        """For each weight that is cut, the device of each equal part of its first axis."""
        return MappingProxyType(self._layout.cuts)

    @property
    def all_devices(self) -> list[torch.device]:
        """Every device that the plan uses: for a stage, for a replica of one, or for a part of a cut weight."""
        return list(dict.fromkeys(itertools.chain(*self._layout.replica_devices, *self.cuts.values())))

    @property
    def peak_bytes(self) -> Mapping[Any, int]:
        """The predicted peak of a training step, by device. Empty for a plan written by hand."""
        loads = self._estimate.loads if self._estimate else {}
        return ByDevice({device: load.peak_bytes for device, load in loads.items()})

    @property
    def speed_up(self) -> float | None:
        """The predicted speed over that of one device with room for the whole step. None if none was predicted."""
        return None if self._timing is None else self._timing.one_device_ns / max(self._timing.step_ns, 1)

    def to_json(self) -> str:
        """The plan as JSON text, which every later version of abreast reads."""
        return planfile.write(self._layout, self._estimate, self._timing)

    @classmethod
    def from_json(cls, text: str | bytes) -> Plan:
        """Read what `to_json` wrote. Raises ValueError, naming the field at fault, if the text is damaged."""
        return cls._of(*planfile.read(text))

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan.from_json, (self.to_json(),)  # The JSON stays readable if this class changes.

    def __eq__(self, other: object) -> bool:
        # The timing is left out, because version 1 of the file has no place for it.
        return isinstance(other, Plan) and (self._layout, self._estimate) == (other._layout, other._estimate)

    def __hash__(self) -> int:
        return hash(frozenset(self.placement.items()))

    def __repr__(self) -> str:
        return table.as_text(self._layout, self.all_devices, self._estimate, self._timing)

    def _repr_html_(self) -> str:
        return table.as_html(self._layout, self.all_devices, self._estimate, self._timing)
