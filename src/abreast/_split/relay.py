"""Passes a vector along a line of devices, or sums vectors on the way back, while those devices go on computing.

    home -> 1 -> 2 -> 3        Each device receives once and sends once, however many there are.

A copy between GPUs holds up the current streams of both. So each device has a stream to receive on and one to send on,
and a vector goes in parts, which keeps all links busy at once. In forward, NCCL does the same in one call, on the
streams that receive. Memory is allocated on the caller's streams. A side stream waits for that stream before it touches
such memory, and tells the allocator.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from abreast import _torch
from abreast._devices import link_works, send
from abreast._split import nccl

# In bytes. On PCIe 4 a part takes about 0.7 ms on each link. Less than the least is quicker sent than set up.
PART, LEAST = 2**24, 2**20
_side_streams: dict[tuple[torch.device, str], torch.Stream] = {}


def can_overlap(devices: Sequence[torch.device], nbytes: int) -> bool:
    """Whether to use the side streams. If not, the copies are plain ones, which can be recorded and differentiated."""
    is_one_kind = all(device.type == devices[0].type != "cpu" for device in devices)
    is_plain = _torch.is_eager() and not _torch.is_watched() and not _torch.is_recording()
    return nbytes >= LEAST and is_one_kind and is_plain and all(link_works(*pair) for pair in pairwise(devices))


def _side_stream(device: torch.device, purpose: str) -> torch.Stream:
    """All threads get the same one, even if they ask at once."""
    return _side_streams.get((device, purpose)) or _side_streams.setdefault((device, purpose), torch.Stream(device))


@contextmanager
def _on_streams(streams: Sequence[torch.Stream]) -> Iterator[None]:
    """Make each current on its device. A stream's own `with` keeps its state in the stream, which threads share."""
    index = torch.accelerator.current_device_index()
    before = [torch.accelerator.current_stream(stream.device) for stream in streams]
    try:
        for stream in streams:
            torch.accelerator.set_stream(stream)
        yield
    finally:
        for stream in before:
            torch.accelerator.set_stream(stream)
        torch.accelerator.set_device_index(index)


def mark(stream: torch.Stream) -> torch.Event:
    """An event that follows the work that `stream` has been given so far."""
    event = torch.Event(stream.device)
    event.record(stream)
    return event


def current_streams(devices: Iterable[torch.device]) -> list[torch.Stream]:
    return [torch.accelerator.current_stream(each) for each in devices if each.type not in ("cpu", "meta")]


@contextmanager
def resumed(streams: Sequence[torch.Stream], grads: Sequence[Tensor | None]) -> Iterator[None]:
    """Run the backward of a node that spans devices on the `streams` that its forward had.

    Autograd restores only the first, and has only that one wait for `grads`.
    """
    others = [stream for stream in streams if stream != torch.accelerator.current_stream(stream.device)]
    for stream in others:
        if own := [grad for grad in grads if grad is not None and grad.device == stream.device]:
            mark(streams[0]).wait(stream)
            for grad in filter(_torch.has_storage, own):
                grad.record_stream(stream)
    with _on_streams(others) if others else nullcontext():
        yield


def _lend(tensor: Tensor, purpose: str) -> torch.Stream:
    """Hand a tensor from the current stream of its device to a side stream, and return that."""
    stream = _side_stream(tensor.device, purpose)
    mark(torch.accelerator.current_stream(tensor.device)).wait(stream)
    tensor.record_stream(stream)
    return stream


def _along(line: Sequence[Tensor], adding: int = 0) -> list[torch.Event]:
    """Copy each vector to the next, or over the first `adding` links add it. Returns the last event of each link."""
    size = PART // line[0].element_size()
    arrived: list[torch.Event] = []
    ends = []
    for link, (source, target) in enumerate(pairwise(line)):
        sending, receiving = _lend(source, "send"), _lend(target, "receive")
        if link < adding:
            _lend(landing := target.new_empty(min(size, len(target))), "receive")
        earlier, arrived = arrived, []
        with _on_streams((sending, receiving)):
            for index, (part, place) in enumerate(zip(source.split(size), target.split(size), strict=True)):
                if earlier:
                    earlier[index].wait(sending)
                if link < adding:
                    place.add_(landing[: len(part)].copy_(part))
                else:
                    place.copy_(part)
                arrived.append(mark(receiving))
        ends.append(arrived[-1])
    return ends


def _by_nccl(devices: Sequence[torch.device], everyone: Sequence[torch.device]) -> bool:
    """NCCL serves only `everyone`, all of a call's devices. Each other list would take seconds and memory to set up."""
    return list(devices) == list(dict.fromkeys(everyone)) and nccl.is_safe_here() and nccl.works(tuple(devices))


def spread(
    vector: Tensor, targets: Sequence[torch.device], everyone: Sequence[torch.device]
) -> tuple[list[Tensor], list[torch.Event]]:
    """A copy on each of `targets`, and the events that those must wait for, if there are any."""
    if not can_overlap(devices := [vector.device, *targets], vector.nbytes):
        return passed_on(vector, targets), []
    line = [vector, *(torch.empty_like(vector, device=target) for target in targets)]
    if _by_nccl(devices, everyone):
        with _on_streams(streams := [_lend(each, "receive") for each in line]):
            nccl.broadcast(line)
        return line[1:], list(map(mark, streams[1:]))
    ends = _along(line)
    return line[1:], [*ends[1:], ends[-1]]  # A device may write to its copy, so it also waits until that has gone on.


def passed_on(tensor: Tensor, targets: Sequence[torch.device]) -> list[Tensor]:
    """A copy on each of `targets`, each made from the one before. So autograd sums their gradients on the way back."""
    return list(accumulate(targets, send, initial=tensor))[1:]


def summed(vectors: Sequence[Tensor], device: torch.device, *, at_once: bool) -> Tensor:
    """The sum on `device`, by way of each vector's own in turn. It may overwrite them.

    Unless it is wanted `at_once`, nothing may read it before `wait_for_sums`.
    """
    if at_once or not can_overlap([*(vector.device for vector in vectors), device], vectors[0].nbytes):
        total = vectors[0]
        for vector in vectors[1:]:
            total = vector + send(total, vector.device)
        return send(total, device)
    _along([*vectors, total := torch.empty_like(vectors[0], device=device)], adding=len(vectors) - 1)
    return total


def wait_for_sums(device: torch.device) -> None:
    """Have the current stream of `device` wait for all that is on its way there. The host does not wait."""
    mark(_side_stream(device, "receive")).wait(torch.accelerator.current_stream(device))
