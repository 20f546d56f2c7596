"""`Plan`: which part of a model lives on which device."""

from __future__ import annotations

import html
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any

import torch

from abreast._devices import Device, as_device
from abreast._placement.plan import planfile
from abreast._placement.plan.planfile import Estimate
from abreast._placement.plan.sizes import format_size

_BAR = 20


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
    """

    def __init__(self, placement: Mapping[str, Device], *, recompute: Iterable[str] = ()) -> None:
        if not isinstance(placement, Mapping):
            raise TypeError(
                f"A plan maps names to devices, as in {{'encoder': 0, 'head': 'cpu'}}, but got {placement!r}. "
                "For a saved plan, use Plan.from_json(text)."
            )
        if not placement:
            raise ValueError("The plan is empty. Name at least one module, or {'': device} for the whole model.")
        if isinstance(recompute, str) or not isinstance(recompute, Iterable):
            raise TypeError(f"A plan's recompute is a list of module names, but got {recompute!r}.")
        self._recompute = tuple(dict.fromkeys(recompute))
        if wrong := [name for name in (*placement, *self._recompute) if not isinstance(name, str)]:
            raise TypeError(f"A plan's names are strings, as named_modules() gives them, but got {wrong}.")
        self._placement: dict[str, torch.device] = {}
        for name, device in placement.items():
            try:
                self._placement[name] = as_device(device, present=False)
            except (TypeError, ValueError) as error:
                raise type(error)(f"The plan's entry for {name!r} is wrong. {error}") from None
            if self._placement[name].type == "meta":
                raise ValueError(f"The plan puts {name!r} on 'meta', where nothing can run. Name a real device.")
        self._devices = list(dict.fromkeys(self._placement.values()))
        self._estimate: Estimate | None = None

    @classmethod
    def _of(cls, placement: Mapping[str, Device], recompute: list[str], order: list[Any], estimate: Any) -> Plan:
        plan = cls(placement, recompute=recompute)
        plan._devices.sort(key=[*order, *plan._devices].index)
        plan._estimate = estimate
        return plan

    @property
    def placement(self) -> Mapping[str, torch.device]:
        """The device of each name. To edit it, make a new plan: `Plan({**plan.placement, "head": "cpu"})`."""
        return MappingProxyType(self._placement)

    @property
    def recompute(self) -> tuple[str, ...]:
        """The modules that are computed again in backward."""
        return self._recompute

    @property
    def devices(self) -> list[torch.device]:
        """The devices that hold part of the model, in the order in which it reaches them."""
        return list(self._devices)

    @property
    def peak_bytes(self) -> Mapping[Any, int]:
        """The predicted peak of a training step, by device. Empty for a plan written by hand."""
        loads = self._estimate.loads if self._estimate else {}
        return ByDevice({device: load.peak_bytes for device, load in loads.items()})

    def to_json(self) -> str:
        """The plan as JSON text, which every later version of abreast reads."""
        return planfile.write(self._placement, self._recompute, self._devices, self._estimate)

    @classmethod
    def from_json(cls, text: str | bytes) -> Plan:
        """Read what `to_json` wrote. Raises ValueError, naming the field at fault, if the text is damaged."""
        return cls._of(*planfile.read(text))

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan.from_json, (self.to_json(),)  # The JSON stays readable if this class changes.

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(frozenset(self._placement.items()))

    # The table

    def _title(self) -> str:
        return "Plan, written by hand" if self._estimate is None else f"Plan for {self._estimate.made_for}"

    def _names_on(self, device: str) -> list[str]:
        return [name or "(all)" for name, its in self._placement.items() if str(its) == device]

    def _rows(self) -> Iterator[tuple[str, float, str, str, str]]:
        """For each device of the estimate: its name, how full it gets, its peak, its weights and its share of FLOPs."""
        loads = self._estimate.loads if self._estimate else {}
        flops = sum(load.flops for load in loads.values()) or 1
        for device, load in loads.items():
            peak = f"{format_size(load.peak_bytes)} of {format_size(load.budget_bytes)}"
            full = min(load.peak_bytes / max(load.budget_bytes, 1), 1)
            yield device, full, peak, format_size(load.weight_bytes), f"{load.flops / flops:.0%}"

    def __repr__(self) -> str:
        lines = [self._title()]
        if self._estimate is None:
            lines += [f"{device!s:<8}{', '.join(self._names_on(str(device)))}" for device in self.devices]
        else:
            lines.append(f"{'device':<8}{'memory':<{_BAR + 2}}{'peak':>20}{'weights':>10}{'FLOPs':>7}  holds")
            for device, full, peak, weights, share in self._rows():
                names = self._names_on(device) or ["(nothing)"]
                holds = ", ".join(names) if len(names) < 3 else f"{names[0]} ... {names[-1]}"
                lines.append(
                    f"{device:<8}[{'#' * round(full * _BAR):.<{_BAR}}]{peak:>20}{weights:>10}{share:>7}  {holds}"
                )
        if self._recompute:
            lines += textwrap.wrap(f"Recomputed: {', '.join(self._recompute)}", 110, subsequent_indent="  ")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        def row(tag: str, cells: Iterable[str]) -> str:
            return "<tr>" + "".join(f'<{tag} style="text-align:left">{cell}</{tag}>' for cell in cells) + "</tr>"

        def holds(device: str) -> str:
            return html.escape(", ".join(self._names_on(device)))

        if self._estimate is None:
            rows = [row("th", ["device", "holds"]), *(row("td", [str(d), holds(str(d))]) for d in self.devices)]
        else:
            rows = [row("th", ["device", "memory", "peak", "weights", "FLOPs", "holds"])]
            for device, full, *figures in self._rows():
                bar = f'<progress value="{full:.3f}" max="1"></progress>'
                rows.append(row("td", [device, bar, *figures, holds(device)]))
        recomputed = f"<p>Recomputed: {html.escape(', '.join(self._recompute))}</p>" if self._recompute else ""
        return f"<table><caption>{html.escape(self._title())}</caption>{''.join(rows)}</table>{recomputed}"
