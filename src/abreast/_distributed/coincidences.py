"""Finds the sizes that a result could have by chance: those of the model, and those that its operations make."""

from __future__ import annotations

from collections import Counter
from typing import Any

from torch import Tensor, nn

from abreast._ops.op import Op
from abreast._ops.operands import tensors_in
from abreast._split.tensor import Split


class MadeSizes:
    """Watches a call on `rows` rows for operations that give them an axis of one of these `sizes` anew."""

    def __init__(self, sizes: set[int], rows: int) -> None:
        self.sizes, self.rows = sizes, rows
        self.found: set[int] = set()

    def see(self, op: Op, result: Any) -> None:
        inputs = list(op.tensors())
        splits = [x for x in inputs if isinstance(x, Split)]
        for size in self.sizes - self.found if splits else ():
            after = max((self._count(y, size) for y in tensors_in(result) if isinstance(y, Split)), default=0)
            is_new = after > 0 and not any(self._count(x, size) for x in splits)
            # A mask for attention is expanded to have its length twice.
            if is_new or (after > sum(self._count(x, size) for x in inputs) and "expand" not in op.name):
                self.found.add(size)

    def _count(self, x: Tensor, size: int) -> int:
        """How many axes of `x` have this size. One may have been flattened with the batch."""
        if not isinstance(x, Split) or x.axis is None:
            return x.meta.shape.count(size) if isinstance(x, Split) else x.shape.count(size)
        others = list(x.meta.shape)
        return (others.pop(x.axis) % (self.rows * size) == 0) + others.count(size)


def widths(model: nn.Module) -> set[int]:
    """The sizes of the model's layers, but for the lengths of its tables."""
    sizes: set[int] = set()
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            sizes.add(module.embedding_dim)
            continue
        sizes.update(value for value in vars(module).values() if type(value) is int)
        sizes.update(n for p in module.parameters(recurse=False) if not nn.parameter.is_lazy(p) for n in p.shape)
        if isinstance(module, nn.RNNBase) and module.bidirectional:
            sizes.add(2 * (module.proj_size or module.hidden_size))
    return sizes


def table_sizes(model: nn.Module) -> set[int]:
    """A table of positions is as long as the longest input, but one of a decoder's queries has a size of its own."""
    sizes = {module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding)}
    return sizes | {n for x in model.buffers() if not nn.parameter.is_lazy(x) for n in x.shape}


def layer_counts(model: nn.Module) -> set[int]:
    """The lengths that a list with an entry for each layer could have. It may have one more, for the input."""
    counts = set(Counter(map(type, model.modules())).values())
    for module in model.modules():
        alike = [len(module)] if isinstance(module, nn.ModuleList) else Counter(map(type, module.children())).values()
        counts.update(count + more for count in alike if count > 1 for more in (0, 1))
    return counts - {1}
