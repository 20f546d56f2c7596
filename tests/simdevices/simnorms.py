"""The kernels behind SyncBatchNorm, which torch has for GPUs and not for the CPU.

They take and return the dtypes that CUDA's do, and refuse what those would refuse or misread: statistics are in at
least float32, counts have the dtype of the running statistics, and no input is empty. Each is one entry of the log.
"""

import torch


def _wide(x):
    assert x.numel() and x.ndim >= 2, "CUDA's kernels need rows"
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _others(x):
    return [0, *range(2, x.ndim)]


def _beside(x, *vectors):
    """The vectors, shaped to meet the channels of `x`, which is wide."""
    assert all(v.dtype == x.dtype and v.shape == x.shape[1:2] for v in vectors), "expected statistics in full precision"
    return [v.reshape(-1, *[1] * (x.ndim - 2)) for v in vectors]


def stats(input, eps):
    variance, mean = torch.var_mean(_wide(input), _others(input), correction=0)
    return mean, (variance + eps).rsqrt().nan_to_num(nan=torch.nan, posinf=0)


def gather_stats_with_counts(input, mean, invstd, running_mean, running_var, momentum, eps, counts):
    dtype = (input if running_mean is None else running_mean).dtype
    assert counts.dtype == dtype and (running_var is None or running_var.dtype == dtype), "expected one dtype"
    assert mean.dtype == invstd.dtype == torch.promote_types(dtype, torch.float32) and counts.shape == mean.shape[:1]
    counts = counts.to(mean.dtype)[:, None]
    total = counts.sum()
    merged = (counts * mean).sum(0) / total
    squares = (counts * (invstd**-2 - eps + (mean - merged) ** 2)).sum(0)
    for running, value in ((running_mean, merged), (running_var, squares / (total - 1))):
        if running is not None:
            running.data.copy_((1 - momentum) * running + momentum * value)
    return merged, (squares / total + eps).rsqrt()


def elemt(input, weight, bias, mean, invstd, eps):
    x = _wide(input)
    assert weight is None or bias is None or weight.dtype == bias.dtype
    weight, bias = (
        torch.full_like(mean, absent) if v is None else _wide(v[None])[0] for v, absent in ((weight, 1), (bias, 0))
    )
    weight, bias, mean, invstd = _beside(x, weight, bias, mean, invstd)
    return torch.empty_like(input).copy_((x - mean) * invstd * weight + bias)


def backward_reduce(grad_out, input, mean, invstd, weight, input_g, weight_g, bias_g):
    assert grad_out.dtype == input.dtype and (weight is not None or not (weight_g or bias_g))
    x, grad = _wide(input), _wide(grad_out)
    total, moment = grad.sum(_others(x)), (grad * (x - _beside(x, mean, invstd)[0])).sum(_others(x))
    by_weight, by_bias = (moment * invstd).to(weight) if weight_g else None, total.to(weight) if bias_g else None
    return total if input_g else None, moment if input_g else None, by_weight, by_bias


def backward_elemt(grad_out, input, mean, invstd, weight, sum_dy, sum_dy_xmu, count):
    assert grad_out.dtype == input.dtype and count.dtype == torch.int32
    x, weight = _wide(input), torch.ones_like(mean) if weight is None else weight
    mean, invstd, weight, total, moment = _beside(x, mean, invstd, weight, sum_dy, sum_dy_xmu)
    centred = _wide(grad_out) - (total + (x - mean) * invstd**2 * moment) / count.sum()
    return torch.empty_like(input).copy_(centred * invstd * weight)


_KERNELS = {
    f"batch_norm_{kernel.__name__}": kernel
    for kernel in (stats, gather_stats_with_counts, elemt, backward_reduce, backward_elemt)
}
# The simulated devices run an operator of another library by its CPU kernel.
_own = torch.library.Library("simdevices", "FRAGMENT")
for _name, _kernel in _KERNELS.items():
    _own.define(str(getattr(torch.ops.aten, _name).default._schema).removeprefix("aten::"))
    _own.impl(_name, _kernel, "CPU")


def install(dispatch_key):
    """Give one kind of device these kernels, for as long as the library that is returned lives."""
    library = torch.library.Library("aten", "IMPL")
    for name in _KERNELS:
        library.impl(name, getattr(torch.ops.simdevices, name).default, dispatch_key)
    return library
