"""Buffers that no checkpoint holds, such as rotary frequencies, in a transformers model that was built on `meta`."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from abreast._devices import CPU
from abreast._loading.empty import become
from abreast._state.shadows import Shadows

#: A module, and the name of one of its buffers.
Place = tuple[nn.Module, str]


def compute_constants(model: nn.Module) -> None:
    """Give such buffers, on the CPU, the values that `from_pretrained` would. Any that it cannot stay on `meta`."""
    for owner in _pretrained_models(model):
        places = [(module, name) for module in owner.modules() for name in module._non_persistent_buffers_set]
        empty = {(module, name): x for module, name in places if (x := module._buffers.get(name)) is not None}
        empty = {place: x for place, x in empty.items() if x.is_meta}
        if not empty:
            continue
        # A buffer that the model does not write in full, or draws at random, comes out differently the second time.
        with torch.random.fork_rng([]), torch.device(CPU), torch.inference_mode(False):
            first, second = (_initialized(owner, empty, start) for start in (0, 1))
        for place, value in first.items():
            if empty[place].is_meta and place in second and torch.equal(value, second[place]):
                become(empty[place], value)


def _pretrained_models(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost transformers models in `module`."""
    if (library := sys.modules.get("transformers.modeling_utils")) is None:
        return
    if isinstance(module, library.PreTrainedModel):
        yield module
    else:
        for child in module.children():
            yield from _pretrained_models(child)


def _initialized(model: nn.Module, empty: dict[Place, Tensor], start: int) -> dict[Place, Tensor]:
    """What the model's initialization makes of buffers that are full of `start`. It runs on shadows with no weights."""
    blanks = {id(x): torch.full_like(x, start, device=CPU) for x in empty.values()}

    def stand_in(tensor: Tensor) -> Tensor:
        if id(tensor) in blanks:
            return blanks[id(tensor)]
        blank = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        return nn.Parameter(blank, requires_grad=False) if isinstance(tensor, nn.Parameter) else blank

    shadows = Shadows.holding(model, stand_in)
    try:
        root: Any = shadows.root
        for shadow in shadows.all():
            vars(shadow).pop("_is_hf_initialized", None)
        root.initialize_weights()
        values = {(module, name): getattr(shadows.of(module), name) for module, name in empty}
    except Exception:  # It may need the weights' values. The first call then names the buffers that have none.
        return {}
    finally:
        shadows.release()
    return {place: x for place, x in values.items() if isinstance(x, Tensor) and not x.is_meta}
