import gc

import pytest


@pytest.fixture(autouse=True, scope="module")
def _few_objects_to_search():
    """`select_members` has the collector look for schedulers, which need not go through all of torch and pytest."""
    gc.freeze()
    yield
    gc.unfreeze()
