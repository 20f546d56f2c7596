import inspect
import warnings

import pytest
import torch
from torch import nn

import abreast

import simdevices
from helpers.twins import sim


class Cumulative(nn.Linear):
    def forward(self, x):
        return super().forward(x).cumsum(0).cumsum(0)


LINE = inspect.getsourcelines(Cumulative.forward)[1] + 1


def test_explain_lists_work_bytes_and_the_users_line():
    model, x = abreast.DataParallel(Cumulative(4, 3), sim(3)), torch.randn(7, 4)
    model(x)
    with simdevices.record() as trace, abreast.explain() as report:
        model(x).sum().backward()
    assert +report.flops == +trace.flops and report.bytes_copied == trace.copied_bytes
    (fallback,) = report.fallbacks
    assert (fallback.operator, fallback.file, fallback.line, fallback.count) == ("cumsum", __file__, LINE, 2)
    assert f"{__file__}:{LINE}: cumsum: gathered and run on sim:0 (2 times)" in str(report)
    assert "sim:2" in str(report) and report._repr_html_().startswith("<pre>device")


def test_a_gather_of_real_work_warns_once_at_the_users_line():
    model = abreast.DataParallel(Cumulative(4, 256), sim(2))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            model(torch.randn(256, 4))
    (warning,) = caught
    assert (warning.category, warning.filename, warning.lineno) == (abreast.SlowPathWarning, __file__, LINE)
    assert "cumsum" in str(warning.message) and "abreast.per_device" in str(warning.message)


def test_nothing_is_recorded_after_the_block():
    x = abreast.split(torch.ones(4), sim(2))
    with pytest.raises(KeyError), abreast.explain() as report:
        raise KeyError
    x.cumsum(0)
    assert not report.fallbacks and not report.bytes_copied and "No slow paths" in str(report)


def test_explain_leaves_what_a_kernel_does_inside_as_it_is():
    """Under a dispatch mode torch would count no versions there, ignore conjugate views, and not autocast."""

    def kernel(x, z):
        return x.add_(1) @ x, z.conj() * z

    def results():
        x, z = torch.ones(2, 2), torch.tensor([[1 + 2j, 3j], [2, 1 - 1j]])
        with torch.autocast("cpu"):
            return torch.ops.explained.kernel(x, z), x._version, torch.linalg.pinv(z)

    with torch.library._scoped_library("explained", "DEF") as library:
        library.define("kernel(Tensor x, Tensor z) -> (Tensor, Tensor)")
        library.impl("kernel", kernel, "CPU")
        with abreast.explain():
            explained = results()
        torch.testing.assert_close(explained, results())
