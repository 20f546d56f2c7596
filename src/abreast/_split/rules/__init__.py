"""The rules for split tensors, a module for each kind of operator. Importing one registers its rules."""

from abreast._split.rules import (  # noqa: F401
    autograd,
    batch_norm,
    conversions,
    hooks,
    indexing,
    joins,
    layers,
    lookups,
    losses,
    pointwise,
    products,
    recurrent,
    reductions,
    views,
)
