"""The stored form of a plan. Every version that was ever written must stay readable."""

from __future__ import annotations

import json
import unicodedata
import zlib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any

import torch

from abreast._devices import as_device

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


def _checksum(placement: Mapping[str, Any], recompute: Sequence[str]) -> int:
    """Shows whether the plan has been edited since its estimate was made."""
    entries = sorted((name, str(device)) for name, device in placement.items())
    return zlib.crc32(json.dumps([entries, sorted(recompute)]).encode())


def write(placement: Mapping[str, Any], recompute: Sequence[str], order: list[Any], estimate: Estimate | None) -> str:
    """The text that `read` reads. `order` lists devices as the model reaches them, since tools may sort the keys."""
    record = {
        "format": FORMAT,
        "version": VERSION,
        "placement": {name: str(device) for name, device in placement.items()},
        "recompute": recompute,
        "order": [str(device) for device in order],
        "estimate": estimate and {**asdict(estimate), "checksum": _checksum(placement, recompute)},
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
        problems.append(f"has the unknown fields {unknown}")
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


def _estimate(value: Any) -> Estimate:
    _record(value, "estimate", ["checksum", *(field.name for field in fields(Estimate))])
    loads = {}
    for device, load in _typed(value["loads"], dict, "estimate.loads").items():
        where = f"estimate.loads.{device}"
        _record(load, where, [field.name for field in fields(Load)])
        numbers = {key: _typed(number, int, f"{where}.{key}") for key, number in load.items()}
        loads[str(_device(device, where))] = Load(**numbers)
    made_for = _typed(value["made_for"], str, "estimate.made_for")
    return Estimate(made_for, _typed(value["input_elements"], int, "estimate.input_elements"), loads)


def read(text: str | bytes) -> tuple[dict[str, torch.device], list[str], list[torch.device], Estimate | None]:
    """The arguments of `write`. The estimate is dropped if the plan has been edited since it was made."""
    if not isinstance(text, (str, bytes, bytearray)):
        raise TypeError(f"Expected a plan's JSON text, but got {text!r}. For a file, pass Path(name).read_bytes().")
    if isinstance(text, str):
        if text.endswith(".json"):
            raise ValueError(f"Expected a plan's JSON text, but got a file name. Pass Path({text!r}).read_bytes().")
        text = text.removeprefix("\ufeff")
    try:
        content = json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        near = error.doc[max(error.pos - 20, 0) : error.pos + 20]
        raise _damaged(
            f"it is not JSON ({error}, near {near!r}), which allows no comments and no comma after a last item"
            if near
            else "it is not JSON, but empty"
        ) from None
    except (UnicodeDecodeError, RecursionError) as error:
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
    _record(content, "the file", ["format", "version", "placement"], ["recompute", "order", "estimate"])
    given = _typed(content["placement"], dict, "placement")
    placement = {name: _device(device, f"entry for {name!r}") for name, device in given.items()}
    names = _typed(content.get("recompute") or [], list, "recompute")
    order = _typed(content.get("order") or [], list, "order")
    recompute = [_typed(name, str, "each entry of recompute") for name in names]
    try:
        estimate = None if content.get("estimate") is None else _estimate(content["estimate"])
    except ValueError as error:
        raise ValueError(f'{error} Delete "estimate" if you cannot, as it is optional.') from None
    if estimate and content["estimate"]["checksum"] != _checksum(placement, recompute):
        estimate = None
    return placement, recompute, [_device(device, "order") for device in order], estimate
