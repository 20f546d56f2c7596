"""The methods of an Ensemble that change which members it has."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from abreast._members import loading
from abreast._wrappers.base import Wrapper


class MemberEdits(Wrapper):
    """The base of `Ensemble`, and of nothing else."""

    def load_member(self, index: int, source: nn.Module | Mapping[str, Any]) -> None:
        """Overwrite one member's parameters and buffers with those of a module or a state dict."""
        row = self._row(index)
        if not isinstance(source, (nn.Module, Mapping)):
            raise TypeError(f"load_member takes a module or a state dict, but got a {type(source).__name__}.")
        loading.load_row(self._wrapped, row, self.member(index), source)
