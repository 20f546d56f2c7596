"""A clean start for tests that count what the collector finds."""

import gc


def collect_everything():
    """One collection is not enough. It cannot see into an autograd graph, so what a hook held waits for the next."""
    while gc.collect():
        pass
