"""For results that share memory: each is handed out as a view of one copy, so that they go on sharing it."""

from __future__ import annotations

from torch import Tensor

from abreast import _torch


def reads_as(view: Tensor, base: Tensor) -> bool:
    """Whether strides alone can make `view` from `base`. They cannot change the dtype, conjugate or negate."""
    return view.dtype == base.dtype and not view.is_conj() and not view.is_neg()


def shows_its_gradient(view: Tensor) -> bool:
    """Whether the user's code sees the gradient of `view`. A view of the copy of its base would pass that by."""
    return view.is_leaf or view.retains_grad or _torch.has_hooks(view)


def view_like(view: Tensor, copy: Tensor, *, start: int = 0, detached: bool) -> Tensor:
    """The elements of `copy` that `view` has of the original, which begins at the storage offset `start`."""
    offset = copy.storage_offset() + view.storage_offset() - start
    return (copy.detach() if detached else copy).as_strided(view.shape, view.stride(), offset)
