"""What cuDNN does to the weights of an RNN, for the simulated devices.

Whenever an RNN is moved or finds new weights, it makes them views of one new block of memory. No mode sees that. The
weights must be on one device. cuDNN reads them in place only if `is_one_block`, and otherwise copies them and warns.
"""

from itertools import accumulate

import torch
from torch import nn

_stock = nn.RNNBase.flatten_parameters


def _layout(weights, has_biases):
    """The offset of each weight, and the block's size. Matrices come first. There is room for biases in any case."""
    order = sorted(range(len(weights)), key=lambda i: weights[i].ndim == 1)
    *offsets, size = accumulate((weights[i].numel() for i in order), initial=0)
    room = 0 if has_biases else sum(len(w) for w in weights if len(w) == len(weights[0]))
    return [offsets[order.index(i)] for i in range(len(weights))], size + room


def is_one_block(weights, has_biases):
    offsets, size = _layout(weights, has_biases)
    block = weights[0].new_empty(0).set_(weights[0].untyped_storage())
    expected = [block.data_ptr() + offset * block.element_size() for offset in offsets]
    is_in_place = len(block) >= size and [w.data_ptr() for w in weights] == expected
    assert not is_in_place or not block[sum(w.numel() for w in weights) : size].any(), "cuDNN would add these biases"
    return is_in_place


def flatten_parameters(rnn):
    weights = rnn._flat_weights
    is_whole = len(weights) == len(rnn._flat_weights_names) and all(isinstance(w, torch.Tensor) for w in weights)
    if not is_whole or any(w.dtype != weights[0].dtype or w.device.type != "sim" for w in weights):
        return _stock(rnn)
    if len({w.data_ptr() for w in weights}) == len(weights):
        each = (4 if rnn.bias else 2) + (rnn.proj_size > 0)
        sizes = rnn.input_size, 0, rnn.hidden_size, rnn.proj_size, rnn.num_layers
        with torch.no_grad():
            torch._cudnn_rnn_flatten_weight(weights, each, *sizes, rnn.batch_first, bool(rnn.bidirectional))


def _flatten(weights, each, *_):
    if len({w.device for w in weights}) > 1:
        raise RuntimeError("Expected all tensors to be on the same device, but found at least two devices")
    offsets, size = _layout(weights, has_biases=each > 3)
    with torch._C.DisableTorchFunction():
        block = weights[0].new_zeros(size)
        for weight, offset in zip(weights, offsets, strict=True):
            weight.set_(block[offset : offset + weight.numel()].view_as(weight).copy_(weight))
    return block


_library = torch.library.Library("aten", "IMPL")
_library.impl("_cudnn_rnn_flatten_weight", _flatten, "PrivateUse1")
nn.RNNBase.flatten_parameters = flatten_parameters
