"""Families of operators that split and stacked tensors both have a rule for, named as `rules.resolve` reads them."""

#: Each element of the result depends on the same element of every tensor argument, after broadcasting.
POINTWISE = """
    abs absolute acos acosh add addcdiv addcmul angle arccos arccosh arcsin arcsinh arctan arctan2 arctanh asin asinh
    atan atan2 atanh bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor ceil clamp
    clamp_max clamp_min clip complex conj_physical copysign cos cosh deg2rad digamma div divide eq erf erfc erfinv exp
    exp2 expm1 fix float_power floor floor_divide fmax fmin fmod frac frexp gcd ge greater greater_equal gt heaviside
    hypot i0 igamma igammac isclose isfinite isinf isnan isneginf isposinf isreal lcm ldexp le lerp less less_equal
    lgamma log log10 log1p log2 logaddexp logaddexp2 logical_and logical_not logical_or logical_xor logit lt
    masked_fill maximum minimum mul multiply mvlgamma nan_to_num ne neg negative nextafter not_equal polar polygamma
    pow rad2deg reciprocal remainder round rsqrt rsub sgn sigmoid sign signbit sin sinc sinh sqrt square sub subtract
    tan tanh true_divide trunc xlogy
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
