"""How an operation on split tensors finds its rule, or else the fallback."""

from __future__ import annotations

from typing import Any

from abreast import _torch
from abreast._dispatch.rules import Decline, Entry, decompose
from abreast._ops.op import Op
from abreast._split.fallback import fallback
from abreast._split.memory import wrote
from abreast._split.scope import Scope
from abreast._split.shards import follow
from abreast._split.tensor import Split, is_spread

_STEP_BY_STEP = Entry(decompose)


class SplitRules(Scope):
    """The part of every split transform that runs operations on split tensors."""

    def shelled(self, op: Op) -> Any:
        return self.run_rule(op)

    def run_rule(self, op: Op) -> Any:
        given, op = op, op.respelled() if op.kwargs else op
        entry = Split.rules.get(op.func, _STEP_BY_STEP)
        applies = entry.always or is_spread(op.args[0] if op.args else None) or any(map(is_spread, op.tensors()))
        if applies and op.kwargs.get("out") is None:
            written = () if entry.always else op.written()
            try:
                result = entry.rule(op)
            except Decline:
                pass
            else:
                for tensor in written:
                    wrote(tensor)
                return result
        return fallback(given)

    def run_plain(self, op: Op) -> Any:
        """Run an operation that has no split argument as it is, and note what it writes."""
        written = op.written()
        result = follow(op, written, self.shards, self.replica) if self.shards else op.run()
        for tensor in written:
            self.wrote(tensor, rebound=op.name == "data=")
        return result

    def caught(self, op: Op) -> Any:
        """Run an operation from C++. A copy comes back plain, as `torch.tensor(x)` may then set its `requires_grad`."""
        result = fallback(op)
        return result.full_tensor() if op.func is _torch.TO_COPY and isinstance(result, Split) else result
