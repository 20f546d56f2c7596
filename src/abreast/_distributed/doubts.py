"""For an argument that looks like a rank's own indices, and whose values Python has read.

Labels may be a permutation by chance, but they are only logged, compared, or paired with the rows in order. So the
error waits until the model picks rows in some other way.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from torch import Tensor

from abreast._dispatch.stack import no_modes
from abreast._distributed.lookups import lookups, picked_rows
from abreast._distributed.places import verb
from abreast._explain.report import user_line
from abreast._ops.op import Op
from abreast._split.partition import Partition


class Doubt:
    """That of one call, whose batch has `rows` on `dim`."""

    def __init__(self, rows: Partition, dim: int) -> None:
        self.rows, self.dim = rows, dim
        self.error: Exception | None = None
        # Whether the model has made a Python list of the rows, into which any index goes unseen.
        self._is_listed = False
        # How often each line has picked each single row.
        self._picked: defaultdict[tuple[str, int], Counter[int]] = defaultdict(Counter)

    def see(self, op: Op, origin_of: Callable[[Any], Any]) -> None:
        """Told of each operation. Those on the integer arguments themselves pick no rows."""
        if (self.error is None and op.name != "unbind") or not op.args or origin_of(op.args[0]) is not None:
            return
        name = verb(op)
        picked = picked_rows(op, name, self.rows.total, self.dim)
        if self.error is None:
            self._is_listed |= picked is not None
            return
        if type(picked) is int:
            self._picked[user_line()][picked] += 1
        elif picked is not None and not isinstance(picked, Tensor):
            raise self.error
        for lookup in lookups(op, name):
            if lookup.size == self.rows.total and lookup.indices.ndim and lookup.indices.numel():
                with no_modes():
                    if lookup.indices.max() < max(self.rows.rows.values()):
                        raise self.error

    def finish(self) -> None:
        """A loop over the batch picks every row equally often."""
        rows = range(self.rows.total)
        uneven = (len(counts) > 1 and len({counts[row] for row in rows}) > 1 for counts in self._picked.values())
        if self.error is not None and (self._is_listed or any(uneven)):
            raise self.error
