"""Times a Transformer's step on all devices, for `python -m abreast`."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from abreast._wrappers.data_parallel import DataParallel


class Sizes(NamedTuple):
    """`rows` are for each device."""

    layers: int = 6
    width: int = 768
    rows: int = 32
    tokens: int = 128
    steps: int = 10


SIZES = Sizes()


def _rows_a_second(model: nn.Module, devices: Sequence[torch.device]) -> float:
    def after(steps: int) -> float:
        for _ in range(steps):
            model.zero_grad()
            model(x).square().mean().backward()
        for device in devices:
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    x = torch.randn(SIZES.rows * len(devices), SIZES.tokens, SIZES.width, device=devices[0])
    start = after(min(SIZES.steps, 3))
    return len(x) * SIZES.steps / (after(SIZES.steps) - start)


def speed_ups(devices: Sequence[torch.device]) -> Iterator[str]:
    """Lines to print. One that cannot be measured, as on a full device, gives the reason."""
    layer = nn.TransformerEncoderLayer(SIZES.width, SIZES.width // 64, 4 * SIZES.width, batch_first=True)
    plain = nn.TransformerEncoder(layer, SIZES.layers, enable_nested_tensor=False)
    wrappers: dict[str, Callable[[nn.Module], nn.Module]] = {
        "abreast.DataParallel": partial(DataParallel, device_ids=devices),
        "nn.DataParallel": partial(nn.DataParallel, device_ids=devices),
    }
    yield f"Speed-up over one device, for {SIZES.layers} Transformer layers on {SIZES.rows} rows a device:"
    for name, wrap in wrappers.items():
        try:
            alone = _rows_a_second(plain.to(devices[0]), devices[:1])
            yield f"  {name}: {_rows_a_second(wrap(plain), devices) / alone:.2f}x"
        except (RuntimeError, AttributeError) as error:  # A torch without CUDA lacks what nn.DataParallel calls.
            yield f"  {name}: did not run: {error}"
