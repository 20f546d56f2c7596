"""Run unedited PyTorch models side by side, with the answer that one device gives."""

from abreast import _released, functional, optim
from abreast._dispatch.gather import gather
from abreast._explain.report import SlowPathWarning, explain
from abreast._members.arguments import each
from abreast._placement.plan.plan import Plan
from abreast._split.opaque import per_device
from abreast._wrappers.call_each import call_each
from abreast._wrappers.compile import compile
from abreast._wrappers.data_parallel import DataParallel
from abreast._wrappers.ensemble import Ensemble
from abreast._wrappers.model_parallel import ModelParallel
from abreast._wrappers.planning import plan
from abreast._wrappers.split import split

__all__ = [
    "DataParallel",
    "Ensemble",
    "ModelParallel",
    "Plan",
    "SlowPathWarning",
    "call_each",
    "compile",
    "each",
    "explain",
    "functional",
    "gather",
    "optim",
    "per_device",
    "plan",
    "split",
]

_released.install()
