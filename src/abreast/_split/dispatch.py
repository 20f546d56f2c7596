"""How an operation on split tensors finds its rule, or else the fallback."""

from __future__ import annotations

from typing import Any

from abreast import _torch
from abreast._dispatch.rules import Decline, decompose
from abreast._ops.op import Op
from abreast._split.fallback import fallback
from abreast._split.memory import wrote
from abreast._split.scope import Scope
from abreast._split.tensor import Split, is_spread


class SplitRules(Scope):
    """The part of every split transform that runs operations on split tensors."""

    def shelled(self, op: Op) -> Any:
        return self.run_rule(op)

    def run_rule(self, op: Op) -> Any:
        given, op = op, op.respelled() if op.kwargs else op
        rule, written = Split.always.get(op.func), []
        if rule is None and (is_spread(op.args[0] if op.args else None) or any(map(is_spread, op.tensors()))):
            rule, written = Split.rules.get(op.func, decompose), op.written()
        try:
            result = NotImplemented if rule is None or op.kwargs.get("out") is not None else rule(op)
        except Decline:
            result = NotImplemented
        if result is NotImplemented:
            return fallback(given)
        for tensor in written:
            wrote(tensor)
        return result

    def caught(self, op: Op) -> Any:
        """Run an operation from C++. A copy comes back plain, as `torch.tensor(x)` may then set its `requires_grad`."""
        result = fallback(op)
        return result.full_tensor() if op.func is _torch.TO_COPY and isinstance(result, Split) else result
