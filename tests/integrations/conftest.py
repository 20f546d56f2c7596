import pytest

from helpers.ranks import Pool


@pytest.fixture(scope="module")
def two_ranks(request):
    """Runs a function of the test's module on two ranks. They are started again only after a failure."""
    pools = []

    def run(function, **arguments):
        pool = pools.pop() if pools else Pool(2, LOCAL_WORLD_SIZE="2")
        try:
            pool.run(request.path, function.__name__, arguments)
        except BaseException:
            pool.close()
            raise
        pools.append(pool)

    yield run
    for pool in pools:
        pool.close()
