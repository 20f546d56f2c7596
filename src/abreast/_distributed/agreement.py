"""The one exchange that starts a call: ranks check that they make the same call, and learn each other's rows."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from numbers import Number
from typing import Any

from torch import Tensor

from abreast._dispatch.shell import Shell
from abreast._distributed.checks import lists
from abreast._distributed.digests import checksums, digest, outline
from abreast._distributed.sharded import is_sharded
from abreast._distributed.world import EVALUATION, NEXT_CALL, World
from abreast._explain.report import warn_once
from abreast._split.arguments import SAMPLES, Arguments
from abreast._split.partition import Partition
from abreast._split.tensor import can_split
from abreast._state.tree import leaves


def agree(
    world: World,
    what: str,
    arguments: Arguments,
    *,
    local: bool | None,
    state: Sequence[int] = (),
    assigned: Mapping[str, Any] | None = None,
    checked: set[Any] | None = None,
    padded: Container[int] = (),
) -> tuple[dict[int, Partition], list[tuple[int, ...]]]:
    """Raise on every rank, unless all do `what` with arguments that fit together.

    Args:
        local: Whether the tensors that have a batch axis hold this rank's rows only. None if there is no batch.
        state: Numbers to pass on.
        assigned: Attributes that must be the same on all ranks too.
        checked: The kinds of call that have been checked for a shared tensor that is taken for rows. It is updated.
        padded: The ids of the tensors whose other axes may differ too.

    Returns:
        Who has which rows of each tensor that holds a rank's own, by its id; and every rank's value of each of `state`.
    """
    plain = [x for x in leaves((arguments.tensors, assigned)) if not isinstance(x, Shell)]
    given = set(map(id, arguments.tensors))
    own = {id(x): (x, axis) for x in plain if local and id(x) in given and (axis := arguments.axis(x)) is not None}
    common = [x for x in plain if id(x) not in own]
    sums = dict(zip(map(id, common), checksums(common), strict=True))

    def describe(x: Tensor) -> str:
        shape = ["rows" if id(x) in own and dim == own[id(x)][1] else str(size) for dim, size in enumerate(x.shape)]
        shape = ["any" if id(x) in padded and size != "rows" else size for size in shape]
        values = ""
        if id(x) not in own and not isinstance(x, Shell) and not is_sharded(x):
            values = f" with checksum {(sums[id(x)] if id(x) in sums else checksums([x])[0]) % 16**8:08x}"
        return f"a {x.dtype} tensor of shape [{', '.join(shape)}]{values}{' that requires grad' * x.requires_grad}"

    everything = outline((arguments.args, sorted(arguments.kwargs.items()), assigned), describe)
    kind = digest((what, len(own)))
    guessed = [x for x, _ in own.values() if id(x) not in arguments.named and x.is_floating_point()]
    guessed = [] if checked is None or kind in checked else guessed
    head = [digest(what), world.passes, digest((everything, list(sums.values()), len(own), len(state)))]
    numbers = [*head, *state, *(x.shape[axis] for x, axis in own.values()), *checksums(guessed)]
    theirs = world.exchange(numbers, NEXT_CALL)
    if any(row[: len(head)] != head for row in theirs):
        raise difference(world, what, {**_one_by_one(arguments), **(assigned or {})}, describe, local)
    columns = list(zip(*theirs, strict=False))[len(head) :]
    states, columns = columns[: len(state)], columns[len(state) :]
    lengths = dict(zip(own, columns, strict=False))
    _check_lengths([x for x, _ in own.values()], lengths, arguments)
    for x, column in zip(guessed, columns[len(own) :], strict=False):
        if x.numel() and len(set(column)) == len(set(lengths[id(x)])) == 1:
            name = arguments.names()[id(x)]
            warn_once(
                f"{name!r} is the same on every rank, and batch='local' takes it for each rank's own rows. If the "
                f"ranks share it, pass dims={{{name!r}: None}}. If it is rows, name its axis in dims.",
                category=UserWarning,
            )
    if checked is not None:
        checked.add(kind)
    return {key: Partition.of(enumerate(rows)) for key, rows in lengths.items()}, states


def _one_by_one(arguments: Arguments) -> dict[str, Any]:
    """The arguments by name, with each of `*args` under a name of its own."""
    given, values = set(map(id, (*arguments.args, *arguments.kwargs.values()))), dict[str, Any]()
    for name, value in arguments.by_name().items():
        values |= {name: value} if id(value) in given else {f"{name}[{i}]": x for i, x in enumerate(value)}
    return values


def _check_lengths(tensors: list[Tensor], lengths: dict[int, tuple[int, ...]], arguments: Arguments) -> None:
    for x in tensors:
        if not can_split(x):
            name = arguments.names()[id(x)]
            raise TypeError(
                f"batch='local' cannot join the ranks' rows of {name!r}, a {type(x).__name__} of layout "
                f"{x.layout}. Pass a dense torch.Tensor, or dims={{{name!r}: None}} if the ranks share it."
            )
    unnamed = [id(x) for x in tensors if id(x) not in arguments.named]
    for key in unnamed:
        if lengths[key] != lengths[first := unnamed[0]]:
            names = arguments.names()
            raise ValueError(
                f"With batch='local' every tensor argument is the rank's rows, but on dim {arguments.dim} the ranks "
                f"have {list(lengths[first])} of {names[first]!r} and {list(lengths[key])} of {names[key]!r}. Pass "
                f"dims={{{names[key]!r}: None}} if the ranks share it, or else give its batch axis in dims. "
                f"{lists.REPAIR}"
            )


def difference(
    world: World, what: str, values: Mapping[str, Any], describe: Callable[[Tensor], str], local: bool | None
) -> Exception:
    """The error for ranks that disagree. All must ask for it."""
    texts = {name: outline(value, describe) for name, value in values.items()}
    (first, passes, ours), *others = world.objects((what, world.passes, texts))
    for rank, (theirs, their_passes, their_values) in enumerate(others, 1):
        if theirs != first:
            return RuntimeError(
                f"Rank 0 {first}, but rank {rank} {theirs}. Every rank must make the same calls, in the same order. "
                f"{EVALUATION}"
            )
        if their_passes != passes:
            return RuntimeError(
                f"Rank 0 has made {passes} backward passes, but rank {rank} has made {their_passes}. Every rank must "
                "make each of them."
            )
        for name in {**ours, **their_values}:
            if (mine := ours.get(name, "missing")) != (other := their_values.get(name, "missing")):
                start = max(next((i for i, letter in enumerate(mine) if letter != other[i : i + 1]), 0) - 100, 0)
                mine, other = mine[start:][:200], other[start:][:200]
                repair = (local and _local_repair(name, values.get(name))) or _REPAIRS[local]
                return ValueError(f"{name!r} is {mine} on rank 0, but {other} on rank {rank}. {repair}")
    return ValueError(f"The ranks' arguments differ in their order or keywords. {_REPAIRS[local]}")


def _local_repair(name: str, value: Any) -> str | None:
    parameter = name.partition("[")[0]
    if isinstance(value, Number) or getattr(value, "ndim", None) == 0:
        return (
            "With batch='local' the model runs once on all ranks' rows, so a number is never joined and must be the "
            "same on all. For a count of rows or tokens, pass the whole batch's, from torch.distributed.all_reduce, or "
            "count inside the model. For a random draw, seed its generator alike on all ranks. For a value that is "
            f"meant to differ, give each row its own: torch.full((rows,), {name})."
        )
    if isinstance(value, Tensor):
        return (
            "With batch='local' only the rows of a tensor may differ between ranks, and one that dims shares must be "
            f"the same. Pad its other axes to one length, or give the value to pad with: pad={{{parameter!r}: 0}} for "
            "the wrapper, or pad=0 for abreast.split."
        )
    if isinstance(value, (list, tuple)):
        return (
            f"If it has an entry for each of the rank's samples, pass dims={{{parameter!r}: {SAMPLES!r}}} to have it "
            f"joined. {_REPAIRS[True]}"
        )
    return None


_REPAIRS = {
    None: "Every rank must build the same model.",
    False: (
        "With batch='whole' every rank must pass the same arguments: seed all ranks alike, or pass batch='local' to "
        "give each rank its own rows."
    ),
    True: (
        "With batch='local' only the rows of tensors may differ between ranks, and their other axes if pad names them. "
        "Lists are joined if dims names their argument. Numbers are never joined: give the whole batch's value. "
        "Tensors are joined inside lists, tuples, dicts and dataclasses, but no other object."
    ),
}
