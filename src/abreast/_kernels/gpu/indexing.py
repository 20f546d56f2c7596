"""What the kernels share: from flat indices to addresses in the operands of `operands.py`.

A point is a tuple of four indices: sample, depth, height and width. Nothing is unfolded: each load works out where its
taps lie, and masks those in the padding.

Along one axis, tap k of pixel j reads the source at (j * stride + k * dilation + shift) / phases, if that is whole.
Only an input gradient has several phases. Pixels of one phase, j % phases, use the same taps, and a program serves one
phase, so no product is spent on the zeros that a strided convolution's transpose implies.
"""

import triton
import triton.language as tl

from abreast._kernels.operands import Operand


@triton.jit
def _number(value, ALIGNED: tl.constexpr):
    if ALIGNED:
        return value
    else:
        return (value >> 1) + 1


@triton.jit
def decoded(operand, ALIGNED: tl.constexpr):
    """An activation as it was before `launch.encoded`."""
    size, stride = operand.size, operand.stride
    return Operand(
        operand.data,
        _number(operand.weight_stride, ALIGNED),
        _number(operand.group_stride, ALIGNED),
        _number(operand.channel_stride, ALIGNED),
        operand.channels,
        (_number(size[0], False), _number(size[1], False), _number(size[2], False), _number(size[3], ALIGNED)),
        (
            _number(stride[0], ALIGNED),
            _number(stride[1], ALIGNED),
            _number(stride[2], ALIGNED),
            _number(stride[3], ALIGNED),
        ),
    )


@triton.jit
def unravel(index, size):
    """The point with a flat index. The first axis takes what is left, so an index past the end stays past the end."""
    rows = index // size[3]
    planes = rows // size[2]
    return planes // size[1], planes % size[1], rows % size[2], index % size[3]


@triton.jit
def offset(point, stride):
    return point[0] * stride[0] + point[1] * stride[1] + point[2] * stride[2] + point[3] * stride[3]


@triton.jit
def within(point, size):
    return (point[0] < size[0]) & (point[1] < size[1]) & (point[2] < size[2]) & (point[3] < size[3])


@triton.jit
def address(operand, problem, groups, channel):
    """Of a channel of one group of one weight."""
    start = problem // groups * operand.weight_stride + problem % groups * operand.group_stride
    return operand.data + (start + channel * operand.channel_stride)


@triton.jit
def as_row(point):
    return point[0][None, :], point[1][None, :], point[2][None, :], point[3][None, :]


@triton.jit
def as_column(point):
    return point[0][:, None], point[1][:, None], point[2][:, None], point[3][:, None]


@triton.jit
def _phase_taps(phase, taps, AXIS: tl.constexpr):
    """Along one axis, the first of a phase's taps, and their number."""
    if AXIS.phases == 1:
        first, count = 0, taps
    else:
        first = taps + phase * 0
        for tap in tl.static_range(AXIS.tap_step - 1, -1, -1):
            first = tl.where((phase + tap * AXIS.dilation + AXIS.shift) % AXIS.phases == 0, tap, first)
        count = (taps - first + AXIS.tap_step - 1) // AXIS.tap_step
    return first, count


@triton.jit
def phase_of(index, target, factor, D: tl.constexpr, H: tl.constexpr, W: tl.constexpr):
    """A phase as a point, the box of its pixels, the first of its taps, and the box of its (channel, tap) pairs."""
    # Triton 3.6, which comes with torch 2.11, cannot put the bare fields in a tuple.
    phase = unravel(index, (1, tl.constexpr(D.phases), tl.constexpr(H.phases), tl.constexpr(W.phases)))
    size = target.size
    pixels = (size[0], tl.cdiv(size[1], D.phases), tl.cdiv(size[2], H.phases), tl.cdiv(size[3], W.phases))
    d, depth = _phase_taps(phase[1], factor.size[1], D)
    h, height = _phase_taps(phase[2], factor.size[2], H)
    w, width = _phase_taps(phase[3], factor.size[3], W)
    return phase, pixels, (0, d, h, w), (factor.size[0], depth, height, width)


@triton.jit
def nth_tap(index, first, box, D: tl.constexpr, H: tl.constexpr, W: tl.constexpr):
    """A phase's (channel, tap) pair, as a point of the weight."""
    channel, d, h, w = unravel(index, box)
    return channel, first[1] + d * D.tap_step, first[2] + h * H.tap_step, first[3] + w * W.tap_step


@triton.jit
def in_target(pixel, phase, D: tl.constexpr, H: tl.constexpr, W: tl.constexpr):
    """A phase's pixel, as a point of the target."""
    return pixel[0], pixel[1] * D.phases + phase[1], pixel[2] * H.phases + phase[2], pixel[3] * W.phases + phase[3]


@triton.jit
def _reads(pixel, tap, phase, AXIS: tl.constexpr):
    return pixel * AXIS.stride + (phase + tap * AXIS.dilation + AXIS.shift) // AXIS.phases


@triton.jit
def read(source, start, pixel, tap, phase, mask, D: tl.constexpr, H: tl.constexpr, W: tl.constexpr):
    """What taps read for pixels, broadcast against each other. `start` is the address of the taps' channels."""
    d, h, w = (
        _reads(pixel[1], tap[1], phase[1], D),
        _reads(pixel[2], tap[2], phase[2], H),
        _reads(pixel[3], tap[3], phase[3], W),
    )
    point = (pixel[0], d, h, w)
    inside = (d >= 0) & (h >= 0) & (w >= 0) & within(point, source.size)
    return tl.load(start + offset(point, source.stride), mask=mask & inside, other=0.0)
