"""The fused rules, by family. Importing this fills the table."""

from abreast._stacked.rules import (  # noqa: F401
    attention,
    autograd,
    axes,
    draws,
    embeddings,
    indexing,
    layers,
    losses,
    norms,
    pointwise,
    products,
    recurrent,
    shapes,
)
