"""Runs the suites named on the command line, or all. Each has a process of its own, so that none disturbs another."""

import argparse
import subprocess
import sys

SUITES: list[str] = [
    "ensembles",
    "populations",
    "sharing",
    "per_sample",
    "data_parallel",
    "model_parallel",
    "plans",
    "processes",
]

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("suites", nargs="*", metavar="suite", help=f"any of {', '.join(SUITES)}")
chosen = parser.parse_args().suites or SUITES
if unknown := [suite for suite in chosen if suite not in SUITES]:
    parser.error(f"no suite is called {unknown[0]!r}; choose from {', '.join(SUITES)}")
for suite in chosen:
    print(f"== {suite}", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{suite}"], check=True)
