"""PyTorch's own operator and module samples. Import them from here alone.

Importing `torch.testing._internal` sets the process up for PyTorch's test suite: it freezes the flags of
`torch.backends` and loads a Hypothesis profile. Our other tests share the process, so neither may last.
"""

import warnings
from unittest import mock

import torch
from hypothesis import settings

_profile = settings.get_current_profile_name()
with warnings.catch_warnings(), mock.patch.object(torch.backends, "disable_global_flags"):
    warnings.simplefilter("ignore")
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_modules import module_db
settings.load_profile(_profile)

__all__ = ["module_db", "op_db"]
