"""On a GPU, `flatten_parameters()` moves an RNN's weights to new memory, and neither a mode nor a version shows it.

Many models call it in every `forward`, as `nn.DataParallel` needs them to.
"""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from abreast import _torch

#: For each RNN, where its weights were after it was last flattened.
_flattened = WeakIdKeyDictionary()


def install() -> None:
    _torch.reroute_flatten_parameters(_flatten)


def _places(weights: list[Tensor]) -> list[tuple[int, ...]]:
    with _torch.no_interception():
        return [(_torch.storage_id(weight), weight.data_ptr(), *weight.stride()) for weight in weights]


def _flatten(stock: Callable[[nn.RNNBase], None], rnn: nn.RNNBase) -> None:
    weights = _torch.flat_weights(rnn)
    # A weight that a hook computes may be on another device than the rest, and cuDNN would refuse them.
    if len({weight.device for weight in weights if isinstance(weight, Tensor)}) > 1:
        return
    is_plain = all(type(weight) in (Tensor, nn.Parameter) and not weight.is_cpu for weight in weights)
    if not is_plain or not _torch.is_eager():
        stock(rnn)
    elif _flattened.get(rnn) != (before := _places(weights)):
        stock(rnn)
        _flattened[rnn] = after = _places(weights)
        for weight in weights if after != before else ():
            weight.data = weight.data  # The transforms see this, and forget where the weight was.
