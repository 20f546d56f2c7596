"""How a stacked gradient says that a member took no part, where a lone member's gradient would be None.

Its row is all negative zero. That is the one value that adding leaves as it finds it, so the mark survives gradient
accumulation, scaling and all-reduce, and it vanishes as soon as the member does take part. To all else it is zero.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

ABSENT = -0.0

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_expected = WeakIdKeyDictionary()


def expect_absence(parameter: Tensor) -> None:
    """From now on, look for the mark in `parameter`'s gradients. Looking costs a pass over them."""
    _expected[parameter] = True


def unmarked(grad: Tensor) -> Tensor:
    """`grad` with any negative zero made positive, for members that did take part."""
    return grad + 0.0


def anyone_absent() -> bool:
    """Whether any living parameter's gradients may hold the mark."""
    return bool(_expected)


def present(parameter: Tensor, grad: Tensor) -> Tensor | None:
    """[N]: which members have a gradient. None if all must have."""
    if parameter not in _expected or not grad.numel():
        return None
    # As an integer, negative zero is the least there is.
    bits = grad.reshape(len(grad), -1).view(_INTEGERS[grad.element_size()])
    return bits.amax(1) != torch.iinfo(bits.dtype).min
