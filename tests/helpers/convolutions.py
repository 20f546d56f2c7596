"""Draws per-sample convolutions, and compares them with a loop of torch's own."""

import dataclasses

import torch
from hypothesis import assume
from hypothesis import strategies as st
from torch.nn import functional as F

import abreast

LAYOUTS = ["contiguous", "channels_last", "folded", "reversed", "sliced", "expanded"]
# The CPU methods that take any shape.
GENERAL_METHODS = ["direct", "depthwise", "grouped", "unfold", "loop"]
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]


def laid_out(tensor, layout):
    """A tensor [N, n, C, *space], or any other of two axes or more, with other strides."""
    axes = list(range(tensor.ndim))
    if layout == "expanded":
        return tensor[:1].expand_as(tensor)
    if layout == "sliced":
        wide = tensor.new_full((*tensor.shape[:-1], 2 * tensor.shape[-1] + 1), float("nan"))
        return wide[..., 1::2].copy_(tensor)
    order = {
        "contiguous": axes,
        "channels_last": axes[:2] + axes[3:] + axes[2:3],
        "folded": axes[1:2] + axes[3:] + axes[:1] + axes[2:3],
        "reversed": axes[::-1],
    }[layout]
    return tensor.permute(order).contiguous().permute([order.index(axis) for axis in axes])


def loop(name, input, weight, bias=None, **options):
    """The twin: one call of torch's operator for each weight."""
    biases = bias if bias is not None and bias.ndim == 2 else [bias] * len(weight)
    return torch.stack([getattr(F, name)(*row, **options) for row in zip(input, weight, biases, strict=True)])


def with_gradients(function, tensors, incoming):
    """The output and the gradient of each tensor."""
    tensors = [tensor.detach().requires_grad_() for tensor in tensors]
    output = function(*tensors)
    return [output.detach(), *torch.autograd.grad(output, tensors, incoming.to(output.dtype))]


@dataclasses.dataclass
class Case:
    """`channels` are those of one group, in and out. `layouts` are of input, weight, bias and incoming gradient."""

    size: tuple
    taps: tuple
    channels: tuple = (2, 3)
    count: int = 3
    samples: int = 2
    transposed: bool = False
    bias: bool = True
    dtype: torch.dtype = torch.float32
    layouts: tuple = ("contiguous",) * 4
    options: dict = dataclasses.field(default_factory=dict)

    @property
    def name(self):
        return f"conv_transpose{len(self.size)}d" if self.transposed else f"conv{len(self.size)}d"

    def tensors(self):
        groups, (inputs, outputs) = self.options.get("groups", 1), self.channels
        weight = (groups * inputs, outputs) if self.transposed else (groups * outputs, inputs)
        shapes = [(self.samples, groups * inputs, *self.size), (*weight, *self.taps), (groups * outputs,)]
        drawn = [torch.randn(self.count, *shape).to(self.dtype) for shape in shapes[: 2 + self.bias]]
        return [laid_out(tensor, layout) for tensor, layout in zip(drawn, self.layouts, strict=False)]

    def ours(self, *tensors, method=None):
        return getattr(abreast.functional, self.name)(*tensors, **self.options, method=method)

    def twin(self, *tensors):
        return loop(self.name, *tensors, **self.options)

    def check(self, method=None, device="cpu"):
        """Output and gradients match the loop's in float64, to a few roundings of the largest value."""
        tensors = self.tensors()
        exact = [tensor.double().contiguous() for tensor in tensors]
        incoming = laid_out(torch.randn_like(self.twin(*exact)).to(self.dtype), self.layouts[3])
        expected = with_gradients(self.twin, exact, incoming.contiguous())
        moved = [tensor.to(device) for tensor in tensors]
        results = with_gradients(lambda *each: self.ours(*each, method=method), moved, incoming.to(device))
        # torch's own half-precision kernels round some partial sums.
        roundings = 4 if self.dtype.itemsize == 2 else 64
        for result, wanted in zip(results, expected, strict=True):
            assert result.dtype == self.dtype
            tolerance = roundings * torch.finfo(self.dtype).eps * max(1, wanted.abs().max().item())
            torch.testing.assert_close(result.cpu().double(), wanted, rtol=0, atol=tolerance)


@st.composite
def cases(draw, dtypes=DTYPES, channels=(1, 1, 2, 3, 5, 8, 9, 17, 33), lengths=(40, 13, 6), counts=(1, 2, 3, 9)):
    rank, transposed = draw(st.integers(1, 3)), draw(st.booleans())

    def per_axis(least, most):
        return draw(st.tuples(*[st.integers(least, most)] * rank))

    size, taps = per_axis(1, lengths[rank - 1]), per_axis(1, 6 - rank)
    stride, padding, dilation = per_axis(1, 3), per_axis(0, 3), per_axis(1, 3)
    options = {
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "groups": draw(st.sampled_from([1, 1, 2, 5])),
    }
    reach = [d * (k - 1) for d, k in zip(dilation, taps, strict=True)]
    if transposed:
        extra = tuple(draw(st.integers(0, max(s, d) - 1)) for s, d in zip(stride, dilation, strict=True))
        options["output_padding"] = extra
        assume(
            all((i - 1) * s + r + e >= 2 * p for i, s, r, e, p in zip(size, stride, reach, extra, padding, strict=True))
        )
    else:
        size = tuple(i + max(0, r - 2 * p) for i, r, p in zip(size, reach, padding, strict=True))
    return Case(
        size,
        taps,
        channels=draw(st.tuples(*[st.sampled_from(channels)] * 2)),
        count=draw(st.sampled_from(counts)),
        samples=draw(st.integers(1, 3)),
        transposed=transposed,
        bias=draw(st.booleans()),
        dtype=draw(st.sampled_from(dtypes)),
        layouts=draw(st.tuples(*[st.sampled_from(LAYOUTS)] * 4)),
        options=options,
    )


@st.composite
def three_by_three(draw, **choices):
    """Cases for Winograd's method."""
    case = draw(cases(**choices))
    size = (*case.size[:-2], *draw(st.tuples(st.integers(5, 14), st.integers(5, 14))))
    padding = (0,) * (len(size) - 2) + draw(st.tuples(st.integers(0, 3), st.integers(0, 3)))
    options = {"padding": padding, "groups": case.options["groups"]}
    return dataclasses.replace(case, size=size, taps=(1, 3, 3)[-len(size) :], options=options)


@st.composite
def one_by_one(draw, **choices):
    """Cases for the pointwise method. Most have the dense pixels that its own kernel needs."""
    case = draw(cases(**choices))
    size = (*case.size[:-1], draw(st.integers(1, 70)))
    layouts = draw(st.sampled_from([("contiguous", *case.layouts[1:3], "contiguous")] * 3 + [case.layouts]))
    options = {"groups": case.options["groups"]}
    return dataclasses.replace(case, size=size, taps=(1,) * len(size), layouts=layouts, options=options)
