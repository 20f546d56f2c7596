import gc
import itertools
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from abreast._autograd import fingerprints, parts
from abreast._devices import default_devices, link_works
from abreast._dispatch import gates
from abreast._placement.run import in_order
from abreast._split import fetching

from helpers.garbage import collect_everything
from vision import declare_missing_operators

if not os.environ.get("ABREAST_REAL_DEVICES"):
    import simdevices  # noqa: F401  (must be imported before the first backward)
elif not torch.accelerator.is_available():
    raise pytest.UsageError("These tests need a GPU, but torch finds none. `make test` runs them on simulated devices.")

declare_missing_operators()

if torch.__version__ < "2.13":  # torch 2.11 gives this warning for a plain `leaf.to(another_device)` too.
    torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(False)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="module")
def _few_objects_to_search():
    """Many tests collect garbage, and `select_members` has the collector search. Both can skip torch and pytest."""
    gates.install()  # On torch 2.14 it searches too, for aliases that the test files have made.
    collect_everything()
    gc.freeze()


@pytest.fixture(autouse=True, scope="module")
def _no_graph_from_other_files():
    """A graph or a hooked result that another file still holds would be looked for in backward, and change counts."""
    for held in (parts._alive, fingerprints._watches, in_order._marks, fetching._graphs):
        held.clear()


@pytest.fixture(autouse=True, scope="module")
def _tested_links():
    """The first use of a link makes copies of its own, so counts would depend on which tests have run."""
    for pair in itertools.combinations(default_devices(), 2):
        link_works(*pair)


def pytest_unconfigure():
    gc.unfreeze()  # Triton reports whatever is not freed at exit.


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def float64():
    """Make float64 the default, so that twins can be compared to 1e-9."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)
