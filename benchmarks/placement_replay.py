"""Replays the simulated devices' log under CUDA's ordering rules, to see how far the devices would overlap.

Each device runs its kernels in the order in which they were issued. A copy between two devices starts when both have
finished all that came before, and holds up both. The host counts as a device that every kernel waits for.
"""

from collections import defaultdict

SENT = ("copy", "collective")


def replayed_time(events, flops_per_byte_sent: float = 0.0) -> float:
    """The last device's end, in FLOPs. Kernels other than products and convolutions, and issuing, take no time."""
    clocks: dict[str, float] = defaultdict(float)
    for event in events:
        if event.op == "copy" and not event.nbytes:  # CUDA returns at once.
            continue
        start = max(clocks[event.source], clocks[event.device], clocks["cpu"])
        if event.op == "copy":
            clocks[event.source] = clocks[event.device] = start + event.nbytes * flops_per_byte_sent
        elif event.op == "synchronize":
            clocks["cpu"] = start
        else:
            clocks[event.device] = start + event.flops
    return max(clocks.values())


def speed_up(events, flops_per_byte_sent: float = 0.0) -> float:
    """Against one device that runs the same kernels."""
    return sum(event.flops for event in events) / replayed_time(events, flops_per_byte_sent)


def replayed_seconds(events, flops: float, memory: float, link: float, kernels: float) -> float:
    """The last device's end, if a second holds so many FLOPs, bytes of memory or of a link, or launches of kernels."""
    clocks: dict[str, float] = defaultdict(float)
    for event in events:
        if event.op == "copy" and not event.nbytes:
            continue
        clocks["cpu"] += 1 / kernels
        start = max(clocks[event.source], clocks[event.device], clocks["cpu"])
        if event.op == "copy":
            clocks[event.source] = clocks[event.device] = start + event.nbytes / link
        elif event.op == "synchronize":
            clocks["cpu"] = start
        else:
            clocks[event.device] = start + event.flops / flops + event.nbytes / memory
    return max(clocks.values())


def replayed_on_streams(events, flops: float, memory: float, link: float, kernels: float) -> float:
    """`replayed_seconds` for the log of `simstreams`, in which each stream has its own clock."""
    clocks: dict[object, float] = defaultdict(float)
    for event in events:
        clocks["cpu"] += (len(event.holds) if event.op == "collective" else 1) / kernels
        start = max(clocks["cpu"], *(clocks[each] for each in event.after))
        seconds = event.nbytes / link if event.op in SENT else event.flops / flops + event.nbytes / memory
        clocks.update(dict.fromkeys(event.holds, start + seconds))
    return max(clocks.values())
