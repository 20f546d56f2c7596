"""Run unedited PyTorch models side by side, with the answer that one device gives."""

from abreast import functional
from abreast._core.report import SlowPathWarning, explain

__all__ = [
    "SlowPathWarning",
    "explain",
    "functional",
]
