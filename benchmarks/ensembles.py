"""One training step of an ensemble, against the loop, vmap, torch.compile, a model fused by hand, and JAX.

Also how time and memory grow with the number of members. Name rows on the command line to run only those.
"""

from __future__ import annotations

import argparse
import dataclasses
import gc
import importlib.util
import math
import warnings
from typing import Any

import torch

from benchmarks.ensembles_workloads import WORKLOADS, Contenders, Step, Workload
from benchmarks.harness import DEVICE, WARM_UP, race, save


def peak_megabytes(workload: Workload, name: str) -> float:
    """The most memory that a contender's tensors take in a step, once it has warmed up."""
    contenders = Contenders(workload)
    gc.collect()
    with torch.profiler.profile(profile_memory=True) as profile:
        step = getattr(contenders, name)()
        for _ in range(WARM_UP if name == "compiled" else 1):
            step()
        gc.collect()
        with torch.profiler.record_function("measured"):
            step()
    held, peak, is_measured = 0, 0, False
    for event in sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns()):
        is_measured |= event.name() == "measured"
        if event.name() == "[memory]" and event.device_type().name.lower() == DEVICE.type:
            held += event.nbytes()
            peak = max(peak, held) if is_measured else held
    return round(peak / 1e6, 2)


def agreeing(contenders: Contenders, names: list[str]) -> tuple[dict[str, Step], dict[str, str]]:
    """The steps that run and give the loop's first losses, and the error of each peer that raises."""
    steps, refused, expected = {}, {}, None
    for name in ["loop", *names]:
        try:
            step = getattr(contenders, name)()
            losses = [float(step()) for _ in range(WARM_UP)]
        except RuntimeError as error:
            if "vmap" not in name:
                raise
            refused[name] = str(error).splitlines()[0][:120]
            continue
        expected = expected or losses
        if not all(math.isclose(a, b, rel_tol=1e-3) for a, b in zip(losses, expected, strict=True)):
            raise AssertionError(f"{name} has the losses {losses}, and the loop {expected}")
        steps[name] = step
    return steps, refused


def compare(workload: Workload, compiled: bool) -> dict[str, Any]:
    names = [*["compiled"] * compiled, "abreast", "abreast_stock_adam", "vmap", *["compiled_vmap"] * compiled]
    if workload.widths:
        names += ["by_hand", *["jax"] * (importlib.util.find_spec("jax") is not None)]
    steps, refused = agreeing(Contenders(workload), names)
    times = race(steps, rounds=21)
    for name, time in times.items():
        print(f"  {name:20}{time!s:32}{time.median / times[names[0]].median:6.2f}x {names[0]}")
    for name, error in refused.items():
        print(f"  {name:20}raises: {error}")
    peaks = {name: peak_megabytes(workload, name) for name in ("compiled", "abreast", "loop", "vmap") if name in steps}
    print(f"  peak memory: {peaks} MB", flush=True)
    return {"ms": times, "raises": refused, "peak_mb": peaks}


def scaling() -> dict[str, Any]:
    sizes = {str(count): dataclasses.replace(WORKLOADS["mlp32"], count=count) for count in (100, 300, 1000)}
    times = race({count: Contenders(workload).abreast() for count, workload in sizes.items()})
    peaks = {count: {name: peak_megabytes(size, name) for name in ("abreast", "loop")} for count, size in sizes.items()}
    for count in sizes:
        print(f"  {count:>5} members of mlp32: {times[count]}, {peaks[count]} MB")
    return {"ms": times, "peak_mb": peaks}


def main() -> None:
    rows = [*WORKLOADS, "scaling"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="row", help=f"any of {', '.join(rows)}")
    parser.add_argument("--no-compile", action="store_true", help="leave out what is compiled, and save nothing")
    options = parser.parse_args()
    if unknown := [row for row in options.rows if row not in rows]:
        parser.error(f"no row is called {unknown[0]!r}; choose from {', '.join(rows)}")
    warnings.filterwarnings("ignore", "There is a performance drop")  # vmap's, for attention.
    warnings.filterwarnings("error", "abreast.compile")  # A step that is not compiled must not be timed as one.
    for row in options.rows or rows:
        print(row, flush=True)
        result = scaling() if row == "scaling" else compare(WORKLOADS[row], not options.no_compile)
        if not options.no_compile:
            save("ensembles", {row: result})


if __name__ == "__main__":
    main()
