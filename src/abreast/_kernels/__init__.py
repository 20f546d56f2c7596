"""Operators with a weight for each sample, on plain tensors.

`linear(input [N, *, in], weight [N, out, in], bias)` gives [N, *, out].

`convolution(input [N, n, C, *space], weight [N, *one weight's shape], bias, stride, padding, dilation, transposed,
output_padding, groups)` gives [N, n, C', *space']. Sizes are ints or sequences, and `padding` may be "same" or
"valid". The result may have any strides: for n > 1 it is often a view of a channels-last [n, N * C', *space'].

`conv_nd(rank, input, ...)` is the same for users: `input` may lack the axis n, and the result has torch's layout.

A bias is None, [N, out] or [out]. Arguments may have any strides, and may be expanded over N. All three check their
arguments, follow autocast and are differentiable to any order.

`availability(device)` tries each convolution method on a device, and says why any cannot be used there.
"""

from abreast._kernels.convolution import conv_nd, convolution
from abreast._kernels.linear import linear
from abreast._kernels.trial import availability

__all__ = ["availability", "conv_nd", "convolution", "linear"]
