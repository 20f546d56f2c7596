"""Overlays: other parameters and buffers for the real modules, which only the thread inside a call sees.

They serve code that must have the real module, such as a hook that asks `module is layer`. The module's `_parameters`
and `_buffers` are replaced by `_Table`s. A `_Table` shows the overlay's tensors to a thread that is inside the overlay,
and the module's own to all other threads and to signal handlers. So one that Ctrl-C leaves behind does no harm.
"""

from __future__ import annotations

import os
import sys
import threading
import traceback
import weakref
from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any

from torch import nn

from abreast._explain.report import is_library, warn_once
from abreast._state.modules import TENSOR_TABLES

# Every call of a wrapper has a frame in this file.
_GUARD = os.path.join(os.path.dirname(os.path.dirname(__file__)), "_dispatch", "interrupts.py")


class _Thread(threading.local):
    overlays: tuple[Overlay, ...] = ()


_thread = _Thread()
_installing = threading.RLock()


def active_overlays() -> tuple[Overlay, ...]:
    return _thread.overlays


def set_active_overlays(overlays: tuple[Overlay, ...]) -> None:
    _thread.overlays = overlays


class without_overlays:
    """Context manager: a block sees the own tensors of `root`, though this thread may be inside a call of it."""

    def __init__(self, root: nn.Module) -> None:
        self._root = root

    def __enter__(self) -> None:
        if outer := _thread.overlays:
            _thread.overlays = tuple(overlay for overlay in outer if overlay.root is not self._root)
        self._outer = outer

    def __exit__(self, *exception: object) -> None:
        _thread.overlays = self._outer


class Overlay:
    """Context manager, for any number of threads: inside it, each module has the tables of the state beside it.

    `root` is the model whose shadows the call runs on. It is None if the call runs on the real modules, as `call_each`
    does, and the first of `pairs` is then the module that is called.
    """

    def __init__(self, root: nn.Module | None, pairs: Iterable[tuple[nn.Module, dict[str, Any]]]) -> None:
        self.root, self._pairs = root, list(pairs)
        self.running = None if root is not None else self._pairs[0][0]
        #: By the id of a `_Table`, what it shows.
        self.tables: dict[int, Any] = {}
        self._installed: list[tuple[dict[str, Any], str, _Table]] = []

    def __enter__(self) -> None:
        with _installing:
            user = (weakref.ref(self),)
            while self._pairs:
                module, state = self._pairs.pop()
                attributes = vars(module)
                for key in TENSOR_TABLES:
                    if type(table := attributes[key]) is not _Table:
                        table = _Table(table)
                    table.users += user
                    self._installed.append((attributes, key, table))
                    attributes[key], self.tables[id(table)] = table, state[key]
        _thread.overlays += (self,)

    def __exit__(self, *exception: object) -> None:
        _thread.overlays = _thread.overlays[:-1]

    def close(self) -> None:
        """Give the modules their plain tables back, unless another overlay needs them."""
        with _installing:
            alone = (weakref.ref(self),)
            for attributes, key, table in self._installed:
                table.users = () if table.users == alone else tuple(x for x in table.users if x() not in (self, None))
                if not table.users and attributes.get(key) is table:
                    attributes[key] = table.own
            self._pairs, self._installed, self.tables = [], [], {}


class _Table(MutableMapping[str, Any]):
    """Takes the place of the dict `own` in a module. `users` are the overlays that have not been closed."""

    # Not a WeakSet: making one for each table would take milliseconds in each call of a large model.
    users: tuple[weakref.ref[Overlay], ...] = ()

    def __init__(self, own: Any) -> None:
        self.own = own

    def _shown(self) -> Any:
        for overlay in reversed(_thread.overlays):
            if (table := overlay.tables.get(id(self))) is not None:
                return table
        return self.own

    def _listed(self) -> Any:
        """The table to loop over. A signal handler that saves a checkpoint must get the module's own tensors."""
        table = self._shown()
        return self.own if table is not self.own and _in_signal_handler() else table

    def __getitem__(self, name: str) -> Any:
        table = self._shown()
        if table is self.own:
            self._warn_of_worker(name)
        return table[name]

    def _warn_of_worker(self, name: str) -> None:
        """Warn if this thread runs a part of a model that is inside `call_each`: forward may have started it."""
        for overlay in filter(None, [user() for user in self.users]):
            if overlay.running is not None and overlay.tables.get(id(self), self.own).get(name) is not self.own[name]:
                selves = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe()))
                if not any(each is overlay.running for each in selves):
                    warn_once(
                        f"This thread reads a module's own {name!r} while another thread's abreast.call_each gives it "
                        "other values. If forward has started this work, do it on forward's own thread.",
                        category=UserWarning,
                    )

    def __setitem__(self, name: str, value: Any) -> None:
        self._shown()[name] = value

    def __delitem__(self, name: str) -> None:
        del self._shown()[name]

    def __contains__(self, name: object) -> bool:
        return name in self._shown()

    def __iter__(self) -> Iterator[str]:
        return iter(self._shown())

    def __len__(self) -> int:
        return len(self._shown())

    def items(self) -> Any:
        return self._listed().items()

    def values(self) -> Any:
        return self._listed().values()

    def copy(self) -> dict[str, Any]:
        return dict(self._listed())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (), None, None, iter(self.items())


def _in_signal_handler() -> bool:
    """Whether a handler has begun since the innermost call did. A handler has its caller's frame for an argument."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_filename == _GUARD:
            break
        if not is_library(frame.f_code.co_filename) and frame.f_back is not None:
            values = list(frame.f_locals.values())
            values += [item for value in values if type(value) is tuple and len(value) <= 3 for item in value]
            if any(value is frame.f_back for value in values):
                return True
    return False
