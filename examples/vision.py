"""Lets torchvision, and so transformers, be imported beside a CPU build of torch.

PyPI's torchvision is built for CUDA. Beside a CPU build its extension does not load, and the import then fails
on two operators that are missing. Its models are plain Python and need neither, so declaring them is enough.
"""

import importlib.util
from contextlib import suppress
from pathlib import Path

import torch


def declare_missing_operators() -> None:
    spec = importlib.util.find_spec("torchvision")
    if spec is None:
        return
    for library in Path(spec.origin).parent.glob("_C*.so"):
        with suppress(OSError):
            torch.ops.load_library(library)
    for name in ("nms", "qnms"):
        if not hasattr(torch.ops.torchvision, name):
            torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
