import pytest
import torch
from hypothesis import HealthCheck, settings

import simdevices  # noqa: F401  (must be imported before the first backward)
from vision import declare_missing_operators

declare_missing_operators()

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def float64():
    """Make float64 the default, so that twins can be compared to 1e-9."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)
