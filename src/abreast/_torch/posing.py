"""Lets the node of one autograd Function pass for that of another."""

from __future__ import annotations

import weakref
from typing import Any


def pose_as(node: Any, function: type) -> None:
    """Have `function_of(node)` give `function`, so that `wrap_backward` finds the node. It keeps its own backward."""
    backward, reference = node._forward_cls.backward, weakref.ref(node)
    node._forward_cls, node.apply = function, lambda *grads: backward(reference(), *grads)


def node_class(function: Any) -> Any:
    """The class of an autograd Function's nodes."""
    return function._backward_cls
