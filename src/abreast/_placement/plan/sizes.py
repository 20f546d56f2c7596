"""Memory sizes as people write them, and each device's budget."""

from __future__ import annotations

import math
import numbers
import os
import re
import sys
import unicodedata
from collections.abc import Iterable, Mapping
from decimal import Decimal
from pathlib import Path

import torch

from abreast._devices import Device, as_device, as_devices, default_devices

Size = int | float | str
Memory = Size | Mapping[Device, Size]

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_UNITS |= {"kilo": 10**3, "mega": 10**6, "giga": 10**9, "tera": 10**12}
_UNITS |= {"kibi": 2**10, "mebi": 2**20, "gibi": 2**30, "tebi": 2**40}
# Release 0.1.0 accepts all of these spellings, such as '11,5 GiB' and '12 000 megabytes'.
_SIZE = re.compile(
    rf"\+?(?P<number>[\d.,][\d.,_' ]*?)(?P<exponent>e[+-]?\d\d?)?\s*(?P<unit>{'|'.join(_UNITS)})(?:b|bytes?)?"
)
_NOT_A_SIZE = "{!r} is not a memory size. Give bytes, or a size such as '12GB', '11.5 GiB' or '800mb'."


def _number(text: str, size: str, in_bytes: bool) -> Decimal:
    """`text` as a number. A count of bytes has no fraction, so there a lone comma can only group thousands."""
    text = text.strip()
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text) and not in_bytes:
        readings = " or ".join(repr(size.replace(",", mark)) for mark in ("", "."))
        raise ValueError(f"The comma in the memory size {size!r} can be read in two ways. Write {readings}.")
    if grouped := re.fullmatch(r"[1-9]\d{0,2}([,_' ])\d{3}(?:\1\d{3})*(?:\.\d+)?", text):
        return Decimal(text.replace(grouped[1], ""))
    if re.fullmatch(r"\d+[.,]?\d*|[.,]\d+", text):
        return Decimal(text.replace(",", "."))
    raise ValueError(_NOT_A_SIZE.format(size))


def parse_size(size: Size) -> int:
    """Bytes. kB, MB, GB and TB are powers of 1000, and KiB, MiB, GiB and TiB powers of 1024, in any letter case."""
    amount: float | Decimal
    if isinstance(size, str):
        match = _SIZE.fullmatch(unicodedata.normalize("NFKC", size).strip().lower())
        if match is None:
            raise ValueError(_NOT_A_SIZE.format(size))
        unit = _UNITS[match["unit"]]
        amount = _number(match["number"], size, in_bytes=unit == 1) * Decimal(f"1{match['exponent'] or ''}") * unit
    elif isinstance(size, numbers.Real) and not isinstance(size, bool):
        amount = size
    else:
        raise TypeError(_NOT_A_SIZE.format(size))
    if not math.isfinite(amount) or amount < 0 or 0 < amount < 1:
        raise ValueError(_NOT_A_SIZE.format(size))
    return int(amount)


def format_size(nbytes: float) -> str:
    """Three digits, in powers of 1000."""
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:.3g} TB"


def _free_on_host() -> int:
    try:
        available = re.search(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())
    except OSError:
        available = None
    if available:
        return 1024 * int(available[1])
    # Other systems have no portable way to read the free memory. They swap when it runs out, so use the total.
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else sys.maxsize // 4


def free_memory(device: torch.device) -> int:
    """What this process could still allocate on `device`."""
    if device.type == "cpu":
        return _free_on_host()
    if device not in default_devices():
        raise ValueError(
            f"The device '{device}' is not on this machine, so its memory is unknown. Give it, as in memory='12GB'."
        )
    try:
        cached = torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(device)
        return torch.accelerator.get_memory_info(device)[0] + cached
    except RuntimeError as error:  # In torch 2.11, these fail on MPS, which has calls of its own.
        module = torch.get_device_module(device)
        if not hasattr(module, "recommended_max_memory"):
            raise ValueError(
                f"Torch cannot say how much memory '{device}' has. Give it, as in memory='12GB'."
            ) from error
        return max(module.recommended_max_memory() - module.current_allocated_memory(), 0)


def given_budgets(
    devices: Iterable[Device] | None, memory: Memory | None, *, present: bool
) -> dict[torch.device, int | None]:
    """Each distinct device, in order, with the bytes given for it. None stands for whatever is free."""
    if not isinstance(memory, Mapping):
        return dict.fromkeys(as_devices(devices, present=present), None if memory is None else parse_size(memory))
    sizes: dict[torch.device, int | None] = {}
    for name, size in memory.items():
        device = as_device(int(name) if isinstance(name, str) and name.isdecimal() else name, present=False)
        if device in sizes:
            raise ValueError(f"memory gives '{device}' twice, in {list(memory)}. Give each device one size.")
        sizes[device] = parse_size(size)
    chosen = as_devices(sizes if devices is None else devices, present=present)
    if unused := [str(device) for device in sizes if device not in chosen]:
        raise ValueError(
            f"memory names {unused}, which devices={[str(device) for device in chosen]} leaves out. "
            "Name the same devices in both, or pass only memory."
        )
    return {device: sizes.get(device) for device in chosen}
