"""The stored form of a plan. Every version that was ever written must stay readable."""

from __future__ import annotations

import json
import unicodedata
import zlib
from collections import Counter
from collections.abc import Collection
from dataclasses import asdict, fields
from typing import Any

import torch

from abreast._devices import as_device
from abreast._placement.plan.estimate import Estimate, Load, Timing
from abreast._placement.plan.layout import Layout, checked_layout

FORMAT = "abreast.plan"
#: For each version, the optional fields.
_FIELDS = {1: ["recompute", "order", "estimate"]}
_FIELDS[2] = [*_FIELDS[1], "replica_devices", "microbatches", "cuts"]


def _new_fields(layout: Layout) -> dict[str, Any]:
    """The fields of version 2, unless the plan can do without them."""
    new = {
        "replica_devices": [list(map(str, row)) for row in layout.replica_devices if len(layout.replica_devices) > 1],
        "microbatches": layout.microbatches,
        "cuts": {name: list(map(str, devices)) for name, devices in layout.cuts.items()},
    }
    return {} if layout.is_plain else new


def _checksum(layout: Layout) -> int:
    """Shows whether the plan has been edited since its estimate was made."""
    entries = sorted((name, str(device)) for name, device in layout.placement.items())
    new = _new_fields(layout).values()
    return zlib.crc32(json.dumps([entries, sorted(layout.recompute), *new], sort_keys=True).encode())


def write(layout: Layout, estimate: Estimate | None, timing: Timing | None) -> str:
    """The text that `read` reads. "order" lists devices as the model reaches them, since tools may sort the keys."""
    timed = {} if timing is None or layout.is_plain else {"timing": asdict(timing)}
    record = {
        "format": FORMAT,
        "version": 1 if layout.is_plain else 2,
        "placement": {name: str(device) for name, device in layout.placement.items()},
        "recompute": layout.recompute,
        "order": [str(device) for device in layout.stages],
        **_new_fields(layout),
        "estimate": estimate and {**asdict(estimate), **timed, "checksum": _checksum(layout)},
    }
    return json.dumps(record, indent=2) + "\n"


def _damaged(problem: str) -> ValueError:
    return ValueError(f"This is not a valid plan: {problem}. Repair it, or save it again with plan.to_json().")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise _damaged(f"it gives {repeated} more than once")
    return dict(pairs)


def _typed(value: Any, kind: type, where: str) -> Any:
    if kind is int and isinstance(value, float) and value.is_integer():  # Some JSON tools write 1.2e10.
        value = int(value)
    if (isinstance(value, int) and not 0 <= value < 2**100) or type(value) is not kind:
        wanted = {int: "a whole number, not below 0", str: "a string", list: "a list", dict: "an object"}[kind]
        raise _damaged(f"{where} must be {wanted}, but is {json.dumps(value)[:60]}")
    return value


def _record(value: Any, where: str, required: Collection[str], optional: Collection[str] = ()) -> dict[str, Any]:
    _typed(value, dict, where)
    problems = []
    if missing := [key for key in required if key not in value]:
        problems.append(f"lacks {missing}")
    if unknown := [key for key in value if key not in required and key not in optional]:
        problems.append(f"has the unknown fields {unknown}" + f", where it may have {[*optional]}" * bool(optional))
    if problems:
        raise _damaged(f"{where} {' and '.join(problems)}")
    return value


def _device(value: Any, where: str) -> torch.device:
    if isinstance(value, str):  # Release 0.1.0 accepts spellings such as "CUDA: 1" and "1".
        value = "".join(unicodedata.normalize("NFKC", value).lower().split())
        value = int(value) if value.isdecimal() else value
    try:
        return as_device(value, present=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"The plan's {where} is wrong. {error}") from None


def _devices(value: Any, where: str) -> list[torch.device]:
    return [_device(device, where) for device in _typed(value, list, where)]


def _timing(value: Any) -> Timing:
    _record(value, "estimate.timing", [field.name for field in fields(Timing)])
    kinds = {"speeds": str, "runner_up": str, "meetings": list}
    found = {key: _typed(item, kinds.get(key, int), f"estimate.timing.{key}") for key, item in value.items()}
    meetings = tuple(_typed(text, str, "each entry of estimate.timing.meetings") for text in found.pop("meetings"))
    return Timing(**found, meetings=meetings)


def _estimate(value: Any, version: int) -> tuple[Estimate, Timing | None]:
    _record(value, "estimate", ["checksum", *(field.name for field in fields(Estimate))], ["timing"] * (version > 1))
    loads = {}
    for device, load in _typed(value["loads"], dict, "estimate.loads").items():
        where = f"estimate.loads.{device}"
        _record(load, where, [field.name for field in fields(Load)])
        numbers = {key: _typed(number, int, f"{where}.{key}") for key, number in load.items()}
        loads[str(_device(device, where))] = Load(**numbers)
    made_for = _typed(value["made_for"], str, "estimate.made_for")
    estimate = Estimate(made_for, _typed(value["input_elements"], int, "estimate.input_elements"), loads)
    return estimate, None if value.get("timing") is None else _timing(value["timing"])


def _layout(content: dict[str, Any]) -> Layout:
    def optional(name: str, kind: type, default: Any) -> Any:
        return _typed(default if content.get(name) is None else content[name], kind, name)

    given = _typed(content["placement"], dict, "placement")
    names = _typed(content.get("recompute") or [], list, "recompute")
    return checked_layout(
        {name: _device(device, f"entry for {name!r}") for name, device in given.items()},
        [_typed(name, str, "each entry of recompute") for name in names],
        [_devices(row, "entry in replica_devices") for row in optional("replica_devices", list, [])],
        optional("microbatches", int, 1),
        {name: _devices(devices, f"cut of {name!r}") for name, devices in optional("cuts", dict, {}).items()},
        _devices(content.get("order") or [], "order"),
    )


def _parsed(text: str | bytes) -> Any:
    if not isinstance(text, (str, bytes, bytearray)):
        raise TypeError(f"Expected a plan's JSON text, but got {text!r}. For a file, pass Path(name).read_bytes().")
    if isinstance(text, str):
        if text.endswith(".json"):
            raise ValueError(f"Expected a plan's JSON text, but got a file name. Pass Path({text!r}).read_bytes().")
        text = text.removeprefix("\ufeff")
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        near = error.doc[max(error.pos - 20, 0) : error.pos + 20]
        raise _damaged(
            f"it is not JSON ({error}, near {near!r}), which allows no comments and no comma after a last item"
            if near
            else "it is not JSON, but empty"
        ) from None
    except (UnicodeDecodeError, RecursionError) as error:
        raise _damaged(f"it is not JSON ({error})") from None


def read(text: str | bytes) -> tuple[Layout, Estimate | None, Timing | None]:
    """The arguments of `write`. The predictions are dropped if the plan has been edited since they were made."""
    content = _parsed(text)
    if _typed(content, dict, "the file").get("format") != FORMAT:
        raise ValueError(
            f'This is not a saved plan: it lacks "format": "{FORMAT}". '
            "For a plain mapping from names to devices, use Plan(json.loads(text))."
        )
    version = _typed(content.get("version"), int, "version")
    if version not in _FIELDS:
        raise ValueError(
            f"This plan has version {version}, but this abreast reads only versions 1 to {max(_FIELDS)}. "
            "Upgrade abreast, or plan again."
        )
    if newer := [key for key in content if key in _FIELDS[2] and key not in _FIELDS[version]]:
        raise ValueError(f'This plan has {newer}, which version {version} lacks. Write "version": 2.')
    _record(content, "the file", ["format", "version", "placement"], _FIELDS[version])
    layout = _layout(content)
    if content.get("estimate") is None:
        return layout, None, None
    try:
        predictions = _estimate(content["estimate"], version)
    except ValueError as error:
        raise ValueError(f'{error} Delete "estimate" if you cannot, as it is optional.') from None
    return (layout, *predictions) if content["estimate"]["checksum"] == _checksum(layout) else (layout, None, None)
