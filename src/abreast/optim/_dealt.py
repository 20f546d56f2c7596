"""The state and the steps of parameters that are dealt over devices. Each block of members steps where it is."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast._split.parameters import Dealt, blocks_of, laid_out_like
from abreast.optim._state import Group


class Block(NamedTuple):
    """The members `rows` of one of the user's groups. `first` has their pieces, and `groups` their hyperparameters."""

    first: Group
    groups: list[Group]
    states: Any
    rows: range | None


def has_dealt(group: Group) -> bool:
    return Dealt in map(type, group["params"])


def pieces_of(tensors: list[Tensor]) -> list[Tensor]:
    """`tensors`, with the pieces that this process has in the place of each dealt one."""
    return [piece for x in tensors for _, piece in blocks_of(x)] if Dealt in map(type, tensors) else tensors


def by_block(stacks: list[Tensor]) -> dict[range, list[Tensor]]:
    """For each block of members that this process has, its pieces of `stacks`."""
    found: dict[range, list[Tensor]] = {}
    for rows, piece in (block for stack in stacks for block in blocks_of(stack) if block[0]):
        found.setdefault(rows, []).append(piece)
    return found


def fill_state(parameter: Dealt, state: dict[str, Any], names: Sequence[str]) -> None:
    """Give `state` the tensors `names` and a count for each member, whether or not this process's members have stepped.

    Ranks then agree on what there is to save and to move, and a new optimizer has a place for all that it can load.
    """
    step = state.get("step", 1 if state.get("momentum_buffer") is not None else 0)  # Torch's SGD keeps no count.
    for name in (name for name in names if state.get(name) is None):
        state[name] = torch.zeros_like(parameter.detach())
    if not isinstance(step, Dealt) and state:
        counts = torch.as_tensor(step or 0 if not isinstance(step, Tensor) else step, dtype=torch.float32).cpu()
        state["step"] = laid_out_like(counts.expand(len(parameter)), parameter)
        note_even(state["step"], counts.expand(len(parameter)))


def note_even(counts: Dealt, values: Tensor | None = None) -> None:
    """Note the blocks whose members have all stepped equally often. Those can use torch's fused kernels."""
    own = [piece if values is None else values[rows.start : rows.stop] for rows, piece in blocks_of(counts)]
    vars(counts)["even"] = [len(x) > 0 and bool((x == x[0]).all()) for x in own]


@contextmanager
def blocks_in(groups: list[Group], states: Any) -> Iterator[list[Block]]:
    """`groups`, which one of the user's became, as blocks that hold only plain tensors."""
    first = groups[0]
    shared, plain = {id(first["params"][at]) for at in first.get("shared", ())}, list[Tensor]()
    found: dict[range, Block] = {}
    counts: list[tuple[dict[str, Any], list[dict[str, Any]]]] = []
    for parameter in first["params"]:
        if not isinstance(parameter, Dealt):
            plain.append(parameter)
            continue
        own = _by_piece(state := states.get(parameter, {}), len(parameter.pieces))
        counts += [(state, own)] if "step" in state else []
        for (rows, piece), piece_state in zip(blocks_of(parameter), own, strict=True):
            if rows:
                block = found.get(rows) or found.setdefault(rows, _block(groups, rows))
                block.first["params"].append(piece)
                block.states[piece] = piece_state
    rest = {**first, "params": plain, "shared": [at for at, x in enumerate(plain) if id(x) in shared]}
    try:
        yield [Block(rest, groups, states, None), *found.values()]
    finally:
        with torch.no_grad():
            for state, own in counts:
                _keep_counts(state, [piece_state["step"] for piece_state in own])


def _block(groups: list[Group], rows: range) -> Block:
    frozen = [row - rows.start for row in groups[0].get("frozen", ()) if row in rows]
    own = groups[rows.start : rows.stop] if len(groups) > 1 else groups
    first = {**groups[0], "params": [], "shared": (), "frozen": frozen}
    return Block(first | ({"members": len(own)} if "members" in first else {}), own, {}, rows)


def _by_piece(state: dict[str, Any], count: int) -> list[dict[str, Any]]:
    own = [{name: x.pieces[at] if isinstance(x, Dealt) else x for name, x in state.items()} for at in range(count)]
    for piece_state, is_even in zip(own, vars(state["step"]).get("even", ()) if "step" in state else (), strict=False):
        if is_even:
            piece_state["step"] = piece_state["step"][0].clone()
    return own


def _keep_counts(state: dict[str, Any], steps: list[Tensor]) -> None:
    counts = state["step"]
    for piece, step in zip(counts.pieces, steps, strict=True):
        if step is not piece:
            piece.copy_(step)
    if (even := [not step.ndim for step in steps]) != vars(counts).get("even"):
        state["step"] = counts.with_parts(counts.pieces)  # Another object, which a compiled step's guards notice.
        vars(state["step"])["even"] = even
