"""Memory sizes as people write them, and each device's budget."""

import numpy as np
import pytest
import torch

from abreast._placement.plan.sizes import given_budgets, parse_size

SIZES = {
    12 * 10**9: ["12GB", "12 gb", " 12G ", "12\u00a0GB", "12 Gigabytes", "12,000,000,000", "1.2e10", 12e9, "12 000 MB"],
    23 * 2**29: ["11.5 GiB", "11.5gib", "11,5 GiB", "11.5Gi", "11776MiB", "11_776 mebibytes"],
    800 * 10**6: ["800mb", ".8GB", "0,800 GB", "800000000 bytes", np.int64(8 * 10**8), "\uff18\uff10\uff10MB"],
    1024: ["1KiB", "1,024", "1,024 B", "1.024 kB"],
    0: [0, "0 GB"],
}


@pytest.mark.parametrize(("nbytes", "spellings"), SIZES.items())
def test_sizes_as_people_write_them(nbytes, spellings):
    assert [parse_size(size) for size in spellings] == [nbytes] * len(spellings)


@pytest.mark.parametrize("size", ["", "GB", "-1GB", "12 GBs", "80%", "1 2GB", "1.2.3", "1,2,3", -1, 0.8, float("nan")])
def test_other_sizes_are_refused(size):
    with pytest.raises(ValueError, match=r"not a memory size.*'12GB'"):
        parse_size(size)


def test_an_ambiguous_size_is_not_guessed():
    with pytest.raises(ValueError, match=r"Write '1024 MB' or '1.024 MB'"):
        parse_size("1,024 MB")


def test_budgets():
    assert given_budgets(None, {"1": "1kB", "cpu": 5}, present=True) == {
        torch.device("sim:1"): 1000,
        torch.device("cpu"): 5,
    }
    assert given_budgets(["cpu", "cpu", 0], {0: 7}, present=True) == {
        torch.device("cpu"): None,
        torch.device("sim:0"): 7,
    }
    with pytest.raises(ValueError, match="gives 'sim:0' twice"):
        given_budgets(None, {0: 1, "sim:0": 2}, present=True)
    with pytest.raises(ValueError, match=r"names \['sim:1'\], which devices=\['sim:0'\] leaves out"):
        given_budgets([0], {1: 1}, present=True)
