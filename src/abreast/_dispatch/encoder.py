"""Keeps the one visible effect of `nn.TransformerEncoder`'s fast path, which any mode or subclass turns off."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from abreast._dispatch.stack import current_transform
from abreast._ops.op import Op


def padding_zeroed(
    modules: Iterable[nn.Module], running: Callable[[Any], Any] | None = None
) -> AbstractContextManager[Any]:
    """Where an encoder among `modules` would have taken that path, give padded positions the value that it gives.

    `running` gives the shadow of a module, if the call runs on shadows.
    """
    encoders = [
        running(module) if running else module for module in modules if isinstance(module, nn.TransformerEncoder)
    ]
    return _hooked(encoders) if encoders else nullcontext()


@contextmanager
def _hooked(encoders: list[nn.TransformerEncoder]) -> Iterator[None]:
    with ExitStack() as hooks:
        for encoder in encoders:
            if not encoder.layers[0].training:
                hooks.enter_context(encoder.register_forward_hook(_zero_padding, with_kwargs=True, prepend=True))
        yield


def _zero_padding(encoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor) -> Tensor | None:
    if current_transform() is None or type(encoder).forward is not nn.TransformerEncoder.forward:
        return None
    op = Op(nn.TransformerEncoder.forward, (encoder, *args), kwargs)
    source, padding = op["src"], op["src_key_padding_mask"]
    if (
        padding is None
        or op["mask"] is not None
        or source.ndim != 3
        or not getattr(encoder, "use_nested_tensor", False)
        or not torch.backends.mha.get_fastpath_enabled()
        or torch.is_autocast_enabled()
        or (torch.is_grad_enabled() and any(x.requires_grad for x in (source, *encoder.layers[0].parameters())))
    ):
        return None
    padding = padding != 0
    if getattr(encoder, "mask_check", True):  # The fast path needs all padding to be at the ends.
        padding = padding & ~((padding.cumsum(1) > 0) & ~padding).any()
    blank = torch.zeros(1, 1, output.shape[-1], dtype=output.dtype, device=output.device)
    return torch.where(padding.unsqueeze(-1), blank if encoder.norm is None else encoder.norm(blank), output)
