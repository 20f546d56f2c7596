"""Joins the lists that have an entry for each of a rank's samples, under `batch="local"`, if `dims` names them.

The model's Python goes through the whole batch on every rank, so every rank gets all entries. Their tensors travel
together, by the collectives of the rows, and the rest is pickled.
"""

from __future__ import annotations

import io
import math
import pickle
import sys
from collections import defaultdict
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast import _torch
from abreast._autograd.copies import recording
from abreast._devices import send
from abreast._dispatch.shell import Shell
from abreast._distributed.agreement import difference
from abreast._distributed.digests import digest, is_array, outline
from abreast._distributed.group import RankGroup
from abreast._distributed.local_rows import join_rows
from abreast._distributed.padding import Fills, fill_for
from abreast._distributed.paths import Path, find, text_of
from abreast._distributed.world import NEXT_CALL, World
from abreast._explain.report import warn_once
from abreast._split.arguments import SAMPLES, Arguments, StandIn
from abreast._split.partition import Partition
from abreast._state.batch_axis import MemberAxis
from abreast._state.tree import leaves


def is_list(value: Any) -> bool:
    return type(value) in (list, tuple)


def _candidates(arguments: Arguments) -> dict[Path, Any]:
    """The outermost lists and arrays in the arguments that `dims` names."""

    def is_wanted(path: Path, value: Any) -> bool:
        if not is_list(value):
            return isinstance(value, MemberAxis) or (is_array(value) and value.ndim > 0)
        if len(path) == 1 and id(value) not in given:  # It is `*args`.
            return False
        has_fields = any(map(is_list, value)) and any(isinstance(x, Tensor) for x in value)  # [images, labels, names]
        return not has_fields or (len(path) == 1 and arguments.dims[path[0]] == SAMPLES)

    values = arguments.by_name() if arguments.dims else {}
    given = set(map(id, (*arguments.args, *arguments.kwargs.values())))
    found = find({name: x for name, x in values.items() if arguments.dims.get(name) in (0, SAMPLES)}, is_wanted)
    # The list in `each([a, b])` has an entry for each member.
    return {path: x for path, x in sorted(found, key=lambda item: text_of(item[0])) if not isinstance(x, MemberAxis)}


class Samples:
    """The lists to join in one call."""

    def __init__(self) -> None:
        #: By its path: each list, and how many entries each rank has.
        self.lists: dict[Path, tuple[Any, tuple[int, ...]]] = {}
        # The lists that are joined only for being as long as the rank's batch.
        self._guessed: list[Path] = []
        self._whole: dict[Path, Any] = {}
        #: The lists that could be taken either way. If the call fails, it is made again with them taken the other way.
        self.in_doubt: dict[Path, Any] = {}

    def choose(self, world: World, what: str, arguments: Arguments, fills: Fills, known: dict[Path, bool]) -> None:
        """All ranks decide together which lists have samples. `known` has what earlier calls settled, and is updated.

        Those are as long as the rank's batch, and could not be lists of tensors that are each joined by itself.
        """
        if not (found := _candidates(arguments)):
            return
        inside = set(map(id, leaves(list(found.values()))))
        others = [x for x in arguments.tensors if id(x) not in inside and not isinstance(x, Shell)]
        others.sort(key=lambda x: id(x) in arguments.named)
        rows = next((x.shape[axis] for x in others if (axis := arguments.axis(x)) is not None), -1)
        head = [digest(what), world.passes, digest(list(map(text_of, found)))]
        own_forms = [digest(_form(value, fill_for(path, fills) is not None)) for path, value in found.items()]
        fit = [all(x.shape[:1] == (len(value),) for x in leaves(value)) for value in found.values()]
        theirs = world.exchange([*head, rows, *map(len, found.values()), *own_forms, *fit], NEXT_CALL)
        if any(row[: len(head)] != head for row in theirs):
            places = {path[0]: f"lists at {[text_of(each) for each in found if each[0] == path[0]]}" for path in found}
            raise difference(world, what, places, repr, True)
        counts, *columns = list(zip(*theirs, strict=True))[len(head) :]
        lengths, forms, fits = (dict(zip(found, columns[i * len(found) :], strict=False)) for i in range(3))
        is_said = {path: arguments.dims[path[0]] == SAMPLES for path in found}
        differs = {path: len(set(forms[path])) > 1 for path in found}
        if min(counts) < 0:  # There are no rows outside the lists.
            likely = sorted(found, key=lambda path: not (differs[path] or known.get(path)))
            counts = next((lengths[path] for path in likely if is_said[path] or differs[path] or known.get(path)), ())
        has_samples = any(is_said[path] or differs[path] or known.get(path) for path in found)
        are_alike = {path: _are_alike(value, fill_for(path, fills) is not None) for path, value in found.items()}
        for path, value in found.items():
            has_other_length = bool(counts) and lengths[path] != counts
            if is_said[path] and (len(path) == 1 or differs[path]):
                are_samples = True
            elif has_other_length:  # Beside a batch's lists of samples there may be others, such as an image size.
                are_samples = is_said[path] and known.get(path, False)
            elif differs[path] or path in known:
                are_samples = differs[path] or known[path]
            elif is_said[path] or (counts and not all(fits[path]) and (has_samples or are_alike[path])):
                are_samples = True
                self._guessed += [] if is_said[path] else [path]
                self.in_doubt |= {} if is_said[path] or has_samples or len(value) < 2 else {path: value}
            else:
                self.in_doubt |= {path: value} if _may_be_samples(value, bool(counts)) else {}
                continue
            if are_samples:
                self.lists[path] = value, lengths[path]
            if any(lengths[path]):
                known[path] = are_samples

    def warn_of_guesses(self, *, has_gathered: bool) -> None:
        """After the call. If it has not gathered, it has not gone through the rows to pair them with the entries."""
        for path, value in self.in_doubt.items():
            if path not in self.lists:
                _warn_of_doubt(path, value)
        for path in () if has_gathered else self._guessed:
            warn_once(
                f"abreast has joined {text_of(path)!r}, as it has as many entries as the rank has rows. If they are "
                f"samples, pass dims={{{path[0]!r}: {SAMPLES!r}}}. If each of its tensors is to be joined by itself, "
                "this call was wrong: count their axis from the end in dims.",
                category=UserWarning,
            )

    def check_reads(self, arguments: Arguments, read: Container[int]) -> None:
        """After the call, which has `read` these tensors: raise if it took a list in doubt for rank 0's part alone."""
        for path in self.in_doubt.keys() & self.lists.keys():
            given = [[arguments.ready.get(id(x), x) for x in leaves(entry)] for entry in self._whole[path]]
            are_read, first = [any(id(x) in read for x in entry) for entry in given], self.lists[path][1][0]
            if any(are_read[:first]) and not any(are_read[first:]):
                raise ValueError(
                    f"abreast has joined {text_of(path)!r}, but the model reads only as many entries as one rank has. "
                    "If each of its tensors is to be joined by itself, count their axis from the end in dims."
                )

    def left_out(self) -> dict[Path, StandIn]:
        """Stand-ins for the ranks to compare, in place of the lists."""
        return {path: StandIn(value, None) for path, (value, _) in self.lists.items()}

    def partitions(self) -> dict[int, Partition]:
        """Who has which entries of each list, by its id."""
        return {id(value): Partition.of(enumerate(lengths)) for value, lengths in self.lists.values()}

    def joined(self, group: RankGroup, rest: Arguments) -> tuple[dict[Path, StandIn], dict[int, Tensor]]:
        """The joined lists, and what stands for those of this rank's tensors that need a gradient, by their ids.

        This rank's entries are the caller's very objects. `rest` are the arguments without the lists.
        """
        if not self.lists:
            return {}, {}
        world, own = group.world, [value for value, _ in self.lists.values()]
        packer = _Packer(set(map(id, leaves(own))), {id(x) for x in rest.tensors if rest.axis(x) is not None})
        packed = world.objects(packer.pack(own, list(self.lists)), "their lists")
        for rank, each in enumerate(packed):
            if isinstance(each, str):
                raise TypeError(f"batch='local' cannot join the entries that rank {rank} has in {each}")
        tensors = _all_tensors(group, packer.tensors, [forms for _, forms in packed])
        theirs = [own if r == world.rank else _Unpacker(data, tensors[r]).load() for r, (data, _) in enumerate(packed)]
        changes = {}
        for i, (path, (value, lengths)) in enumerate(self.lists.items()):
            parts, start = [each[i] for each in theirs], sum(lengths[: world.rank])
            whole = type(value)(x for part in parts for x in part) if is_list(value) else _concatenated(parts)
            self._whole[path] = whole
            changes[path] = StandIn(value, whole, tuple(whole), slice(start, start + len(value)))
        return changes, {id(x): y for x, y in zip(packer.tensors, tensors[world.rank], strict=True) if y is not None}


def _concatenated(arrays: Sequence[Any]) -> Any:
    return sys.modules["numpy"].concatenate([array for array in arrays if len(array)] or arrays)


def _form(value: Any, is_padded: bool) -> str:
    """What must be the same on all ranks, if the list is to be taken as it is."""
    return outline(value, lambda x: f"{x.dtype}{x.ndim}{'' if is_padded else x.shape[1:]}")


def _are_alike(value: Any, is_padded: bool) -> bool:
    """Whether the entries of `value` differ in no more than their tensors' lengths, or else are no bare tensors."""
    return not all(isinstance(x, Tensor) for x in value) or len({_form(x, is_padded) for x in value}) < 2


def _may_be_samples(value: Any, has_rows: bool) -> bool:
    are_fields = all(isinstance(x, Tensor) for x in value) and len({(x.ndim, x.dtype) for x in value}) > 1
    return not are_fields and len(value) > 0 and (has_rows or bool(leaves(value)))


def _warn_of_doubt(path: Path, value: Any) -> None:
    """For a list that is alike on all ranks, and is not joined. It could have samples, or views, or settings."""
    tensors, name = leaves(value), path[0]
    other, repair = "values that the ranks share", "pass it as an argument for which dims has None"
    if tensors:
        other = "tensors that are each joined by itself"
        repair = f"count their batch axis from the end, as in dims={{{name!r}: {-tensors[0].ndim}}}"
    warn_once(
        f"{text_of(path)!r} is a list of {len(value)} on each rank. It may have an entry for each sample, or {other}, "
        f"and abreast takes it for the second. For the first, pass dims={{{name!r}: {SAMPLES!r}}}. For the second, "
        f"{repair}.",
        category=UserWarning,
    )


class _Form(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    has_history: bool
    device_type: str


class _Packer(pickle.Pickler):
    """Pickles entries, and lists their tensors. Those in `reached` are in containers, and those in `rows` are batch."""

    def __init__(self, reached: set[int], rows: set[int]) -> None:
        super().__init__(file := io.BytesIO())
        self._file, self._reached, self._rows = file, reached, rows
        self.tensors: list[Tensor] = []
        self._numbers: dict[int, int] = {}

    def pack(self, lists: list[Any], paths: list[Path]) -> tuple[bytes, list[_Form]] | str:
        """Failure gives a message, so that all ranks can raise it."""
        try:
            self.dump(lists)
        except Exception as error:
            return f"{' or '.join(map(text_of, paths))}: {error}. Use dense tensors, in dicts or dataclasses."
        forms = [_Form(tuple(x.shape), x.dtype, _torch.has_history(x), x.device.type) for x in self.tensors]
        return self._file.getvalue(), forms

    def persistent_id(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return None
        if isinstance(x, Shell) or x.layout != torch.strided or x.is_nested or x.is_quantized or x.is_meta:
            raise TypeError(f"one holds a {type(x).__name__} of layout {x.layout} that cannot be sent")
        if id(x) in self._rows or (_torch.has_history(x) and id(x) not in self._reached):
            raise TypeError("a tensor in one is also another argument, or needs a gradient and is inside an object")
        if self._numbers.setdefault(id(x), len(self.tensors)) == len(self.tensors):
            self.tensors.append(x)
        is_plain = type(x) in (Tensor, torch.nn.Parameter)
        return self._numbers[id(x)], None if is_plain else (type(x), vars(x))


class _Unpacker(pickle.Unpickler):
    def __init__(self, data: bytes, tensors: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._tensors = tensors

    def persistent_load(self, key: Any) -> Tensor:
        number, subclass = key
        if subclass is not None and type(self._tensors[number]) is Tensor:
            self._tensors[number] = self._tensors[number].as_subclass(subclass[0])
            vars(self._tensors[number]).update(subclass[1])
        return self._tensors[number]


def _all_tensors(group: RankGroup, own: list[Tensor], forms: list[list[_Form]]) -> list[list[Any]]:
    """Each rank's tensors, by a gather for each dtype. Of this rank's own, those that need no gradient are None."""
    found: list[list[Any]] = [[None] * len(each) for each in forms]
    kinds, me = defaultdict[Any, list[tuple[int, int]]](list), group.world.rank
    for rank, each in enumerate(forms):
        for i, form in enumerate(each):
            kinds[form.dtype, form.has_history].append((rank, i))
    for (dtype, has_history), places in kinds.items():
        sizes = [math.prod(forms[rank][i].shape) for rank, i in places]
        with recording(has_history), torch.set_grad_enabled(has_history):
            mine = [send(own[i].as_subclass(Tensor), group.home).reshape(-1) for rank, i in places if rank == me]
            flat = torch.cat(mine or [torch.empty(0, dtype=dtype, device=group.home, requires_grad=has_history)])
            partition = Partition.of((rank, size) for (rank, _), size in zip(places, sizes, strict=True))
            parts = join_rows(group, flat, 0, partition).full_tensor().split(sizes)
            for (rank, i), part in zip(places, parts, strict=True):
                if rank != me or has_history:
                    device = group.home if has_history else forms[rank][i].device_type
                    found[rank][i] = part.view(forms[rank][i].shape).to(device, copy=True)
    return found
