"""Families of operators that several transforms know of, named as `rules.resolve` reads them.

Those that are collections hold values of `Op.name`, so they also serve to look an operation up.
"""

#: Each element of the result depends on the same element of every tensor argument, after broadcasting.
POINTWISE = """
    abs absolute acos acosh add addcdiv addcmul angle arccos arccosh arcsin arcsinh arctan arctan2 arctanh asin asinh
    atan atan2 atanh bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor ceil clamp
    clamp_max clamp_min clip conj_physical copysign cos cosh deg2rad digamma div divide eq erf erfc erfinv exp
    exp2 expm1 fix float_power floor floor_divide fmax fmin fmod frac frexp gcd ge greater greater_equal gt heaviside
    hypot i0 igamma igammac isclose isfinite isinf isnan isneginf isposinf isreal lcm ldexp le lerp less less_equal
    lgamma log log10 log1p log2 logaddexp logaddexp2 logical_and logical_not logical_or logical_xor logit lt
    masked_fill maximum minimum mul multiply mvlgamma nan_to_num ne neg negative nextafter not_equal polar polygamma
    pow rad2deg reciprocal remainder round rsqrt rsub sgn sigmoid sign signbit sin sinc sinh sqrt square sub subtract
    tan tanh true_divide trunc xlogy torch.complex
    and or xor invert lshift rshift mod truediv floordiv
    celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu relu6 selu silu softplus
    softshrink softsign tanhshrink threshold
    special.digamma special.entr special.erf special.erfc special.erfcx special.erfinv special.exp2 special.expit
    special.expm1 special.gammainc special.gammaincc special.gammaln special.i0 special.i0e special.i1 special.i1e
    special.log1p special.log_ndtr special.logit special.ndtr special.ndtri special.polygamma special.psi special.round
    special.sinc special.xlog1py special.xlogy special.zeta
"""

#: Casts. Each returns its argument itself if that has the dtype already.
CASTS = """
    Tensor.bfloat16 Tensor.bool Tensor.byte Tensor.cdouble Tensor.cfloat Tensor.char Tensor.double Tensor.float
    Tensor.half Tensor.int Tensor.long Tensor.short
"""

#: Methods by which a value reaches Python.
TO_PYTHON = """
    Tensor.item Tensor.tolist Tensor.__bool__ Tensor.__int__ Tensor.__float__ Tensor.__complex__ Tensor.__index__
    is_nonzero
"""

#: Questions that depend only on shape and dtype.
DESCRIPTIONS = frozenset(
    """
    shape size ndim dim ndimension numel nelement is_same_size dtype is_floating_point is_complex is_signed result_type
    element_size itemsize nbytes layout is_sparse is_sparse_csr is_nested is_quantized is_mkldnn is_xla is_mtia
    """.split()
)

#: Methods that take a shape from another tensor, each with the one that takes the shape itself.
SHAPED_AS = {"view_as": "view", "reshape_as": "reshape", "expand_as": "expand"}
#: Methods that turn a tensor into a view of itself, each with the one that returns the view.
IN_PLACE_VIEWS = {f"{name}_": name for name in ("squeeze", "unsqueeze", "t", "transpose", "swapaxes", "swapdims")}

RNNS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
#: Each cell, with the RNN that it is one step of.
RNN_CELLS = {f"{name}_cell": name for name in RNNS}

#: The parameter that holds lengths or offsets, which torch wants on the CPU wherever the other operands are.
LENGTHS = {
    **dict.fromkeys((*RNNS, "_pad_packed_sequence"), "batch_sizes"),
    "_pack_padded_sequence": "lengths",
    "tensor_split": "tensor_indices_or_sections",
}


def _of_each_rank(patterns: str) -> dict[str, int]:
    return {pattern.format(rank): rank for pattern in patterns.split() for rank in (1, 2, 3)}


# Each with its number of spatial axes.
TRANSPOSED_CONVOLUTIONS = _of_each_rank("conv_transpose{}d")
CONVOLUTIONS = _of_each_rank("conv{}d") | TRANSPOSED_CONVOLUTIONS
POOLS = _of_each_rank(
    """
    avg_pool{}d adaptive_avg_pool{}d lp_pool{}d
    max_pool{}d max_pool{}d_with_indices adaptive_max_pool{}d adaptive_max_pool{}d_with_indices
    """
)
CHANNEL_DROPOUTS = _of_each_rank("dropout{}d")
