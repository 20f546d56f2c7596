"""The stored form of a plan. Every version that was ever written must stay readable."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, fields
from typing import Any

from abreast._core.devices import as_device

FORMAT = "abreast.plan"
VERSION = 1


@dataclass(frozen=True)
class Load:
    """What a step is predicted to ask of one device. `fixed_bytes` is weights, gradients and optimizer state."""

    peak_bytes: int
    budget_bytes: int
    weight_bytes: int
    fixed_bytes: int
    flops: int


@dataclass(frozen=True)
class Estimate:
    """The call that a plan was measured on, and each device's load. It never affects results."""

    made_for: str
    input_elements: int
    loads: dict[str, Load]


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
        problems.append(f"has the unknown fields {unknown}")
    if problems:
        raise _damaged(f"{where} {' and '.join(problems)}")
    return value


def _estimate(value: Any) -> Estimate:
    _record(value, "estimate", [field.name for field in fields(Estimate)])
    loads = {}
    for device, load in _typed(value["loads"], dict, "estimate.loads").items():
        where = f"estimate.loads.{device}"
        _record(load, where, [field.name for field in fields(Load)])
        numbers = {key: _typed(number, int, f"{where}.{key}") for key, number in load.items()}
        loads[str(as_device(device, present=False))] = Load(**numbers)
    made_for = _typed(value["made_for"], str, "estimate.made_for")
    return Estimate(made_for, _typed(value["input_elements"], int, "estimate.input_elements"), loads)


def read(text: str | bytes) -> tuple[dict[str, Any], list[str], Estimate | None]:
    """The placement, the modules to recompute and the estimate in `text`."""
    if not isinstance(text, (str, bytes, bytearray)):
        raise TypeError(f"Expected a plan's JSON text, but got {text!r}. For a file, pass Path(name).read_bytes().")
    if isinstance(text, str):
        if text.endswith(".json"):
            raise ValueError(f"Expected a plan's JSON text, but got a file name. Pass Path({text!r}).read_bytes().")
        text = text.removeprefix("\ufeff")
    try:
        content = json.loads(text, object_pairs_hook=_without_repeats)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise _damaged(f"it is not JSON ({error})") from None
    if _typed(content, dict, "the file").get("format") != FORMAT:
        raise ValueError(
            f'This is not a saved plan: it lacks "format": "{FORMAT}". '
            "For a plain mapping from names to devices, use Plan(json.loads(text))."
        )
    version = _typed(content.get("version"), int, "version")
    if version != VERSION:
        raise ValueError(
            f"This plan has version {version}, but this abreast reads only {VERSION}. Upgrade abreast, or plan again."
        )
    _record(content, "the file", ["format", "version", "placement"], ["recompute", "estimate"])
    placement = _typed(content["placement"], dict, "placement")
    recompute = [] if content.get("recompute") is None else _typed(content["recompute"], list, "recompute")
    estimate = None if content.get("estimate") is None else _estimate(content["estimate"])
    return placement, [_typed(name, str, "each entry of recompute") for name in recompute], estimate
