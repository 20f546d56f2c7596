"""How code below `_wrappers` tells abreast's wrappers from the user's modules."""

from __future__ import annotations

from typing import Any

from torch import nn


class WrapperBase(nn.Module):
    """The base class of `DataParallel`, `ModelParallel` and `Ensemble`."""

    #: The model inside. It is kept in `__dict__`, and is not a child module.
    _wrapped: nn.Module


def is_wrapper(value: Any) -> bool:
    """Whether `value` is one of abreast's wrappers, and already holds its model."""
    return isinstance(value, nn.Module) and "_wrapped" in vars(value)
