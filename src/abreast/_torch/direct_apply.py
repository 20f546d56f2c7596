"""A Function's `apply` without the Python around it, which takes longer than a small operator."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


def direct_apply(function: Any) -> Callable[..., Any]:
    """Only for plain tensors, under no transform of torch or abreast. From torch 2.14 it is the usual `apply`."""
    if torch.__version__ >= "2.14.0a0":
        return lambda *args: function.apply(*args)
    return vars(torch._C._FunctionBase)["apply"].__get__(None, function)
