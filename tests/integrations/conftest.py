import pytest

from helpers.ranks import Pool, simulated_pool


def _runner(request, start):
    """Runs a function of the test's module on two ranks. They are started again only after a failure."""
    pools = []

    def run(function, **arguments):
        pool = pools.pop() if pools else start()
        try:
            pool.run(request.path, function.__name__, arguments)
        except BaseException:
            pool.close()
            raise
        pools.append(pool)

    yield run
    for pool in pools:
        pool.close()


@pytest.fixture(scope="module")
def two_ranks(request):
    yield from _runner(request, lambda: Pool(2, LOCAL_WORLD_SIZE="2"))


@pytest.fixture(scope="module")
def two_ranks_with_devices(request):
    yield from _runner(request, simulated_pool)
