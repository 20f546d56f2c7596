"""A test marked `ranks(2, 3)` runs its body on every rank of a job of 2, and again of 3, in float64."""

import inspect

import pytest

from helpers.ranks import Pool

_pools = {}


@pytest.fixture(autouse=True)
def world_size():
    return None


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("ranks"):
        metafunc.parametrize("world_size", marker.args, ids="{} ranks".format)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    size = pyfuncitem.funcargs["world_size"]
    if size is None:
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    pool = _pools.pop(size, None) or Pool(size)
    try:
        pool.run(pyfuncitem.path, pyfuncitem.originalname, arguments)
    except BaseException:
        pool.close()
        raise
    _pools[size] = pool
    return True


@pytest.fixture(autouse=True, scope="package")
def _closing_pools():
    yield
    while _pools:
        _pools.popitem()[1].close()
