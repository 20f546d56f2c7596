"""What all calls of one model share, on any thread."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from abreast._autograd.fingerprints import Fingerprint, changed, is_readable
from abreast._explain.report import warn_once
from abreast._placement.run.placement import Placement
from abreast._placement.run.scopes import ending_with

_WRITTEN = (
    "ModelParallel returned a parameter or a buffer from another device, as a copy. That copy was written to, and the "
    "model's own has not changed. Write to the model's attribute instead."
)


class SharedState:
    """It is kept apart from the wrapper, as a lock can be neither copied nor pickled."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        #: The parameters and buffers, by name, that the model had before the call that is running.
        self.tensors: Mapping[str, Tensor] = {}
        self._copies: list[Fingerprint] = []

    def note_copies(self, copies: Iterable[Tensor]) -> None:
        """A call has returned these copies of the model's tensors. Those of the last call are checked once more."""
        self.check_copies()
        self._copies = [Fingerprint(copy) for copy in copies if is_readable(copy)]

    def check_copies(self) -> None:
        """Warn if the caller has written to one."""
        if changed(self._copies):
            self._copies = []
            warn_once(_WRITTEN, category=RuntimeWarning)

    @contextmanager
    def alone(self, placement: Placement) -> Iterator[None]:
        """Exact micro-batches set the model's attributes back between runs, so such calls run one at a time."""
        with self._lock, ending_with(partial(setattr, self, "tensors", self.tensors)):
            self.tensors = placement.tensors
            yield


_states, _making = WeakIdKeyDictionary(), threading.RLock()


def shared_by_calls(model: nn.Module) -> SharedState:
    with _making:
        return _states.get(model) or _states.setdefault(model, SharedState())
