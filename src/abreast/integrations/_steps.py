"""Runs a whole step of another library inside one call of a DataParallel.

The step's loss, logging and generation then see the whole batch, as the model does, and need no correction.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from abreast._state.contents import container_parts, with_parts
from abreast._wrappers.base import Wrapper, call_within


@contextmanager
def from_extra(extra: str) -> Iterator[None]:
    """The context for importing the libraries that an extra of the package installs."""
    try:
        yield
    except ModuleNotFoundError as error:
        message = f"abreast.integrations.{extra} needs {error.name}. Install it with: pip install 'abreast[{extra}]'"
        raise ModuleNotFoundError(message, name=error.name) from error


@contextmanager
def replaced(table: dict[str, Any], /, **values: Any) -> Iterator[None]:
    """A block in which `table`, such as an object's `vars`, has other values."""
    before = {name: table[name] for name in values if name in table}
    table.update(values)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            del table[name]
        table.update(before)


def entries_of(batch: Any) -> dict[str, Any]:
    """The entries of a batch, under the names that `dims` and `pad` know them by: their keys or positions."""
    return {str(key): value for key, value in (container_parts(batch) or {"batch": batch}).items()}


def with_entries(batch: Any, entries: dict[str, Any]) -> Any:
    """A copy of `batch` that has these entries."""
    parts = container_parts(batch)
    return with_parts(batch, {key: entries[str(key)] for key in parts}) if parts else entries["batch"]


def run_step(wrapper: Wrapper, name: str, step: Callable[[Any], Any], batch: Any) -> Any:
    """`step(batch)`, as a call of `wrapper`. Under `batch="local"`, the result has this rank's rows."""
    return call_within(wrapper, name, lambda **entries: step(with_entries(batch, entries)), entries_of(batch))


def run_for_all_rows(wrapper: Wrapper, name: str, step: Callable[[Any], Any], batch: Any) -> Any:
    """As `run_step`, for a step with no backward. The result is the whole batch's, and may hold split tensors."""
    results: list[Any] = []
    run_step(wrapper, name, lambda joined: results.append(step(joined)), batch)
    return results[0]
