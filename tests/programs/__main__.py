"""Run chosen seeds, or a saved program, under the wrappers whose names match a pattern such as 'Ensemble*'."""

import argparse
import fnmatch
import sys
from pathlib import Path

import torch

TESTS = Path(__file__).parents[1]
sys.path[:1] = [str(TESTS), str(TESTS / "simdevices"), str(TESTS.parent / "examples")]

from programs.subjects import DEALT, SUBJECTS  # noqa: E402
from programs.survey import RANKS, Survey, on_two_ranks, print_on_a_rank  # noqa: E402
from programs.verdicts import judge  # noqa: E402

import simdevices  # noqa: E402, F401

SUBJECTS |= DEALT
parser = argparse.ArgumentParser(prog="python tests/programs", description=__doc__)
parser.add_argument("pattern", help=", ".join([*SUBJECTS, RANKS]))
parser.add_argument("--seeds", nargs=2, type=int, default=(0, 100), metavar=("START", "STOP"))
parser.add_argument("--examples", type=int, default=2, help="how many failures of each symptom to shrink and print")
parser.add_argument("--file", type=Path, help="a program as a failure prints it, to run in place of the seeds")
options = parser.parse_args()

if options.pattern == RANKS and not options.file:
    on_two_ranks(print_on_a_rank, seeds=range(*options.seeds), examples=options.examples)
    sys.exit()

torch.set_default_dtype(torch.float64)
for name in fnmatch.filter(SUBJECTS, options.pattern) or parser.error(f"No wrapper matches {options.pattern!r}."):
    if options.file:
        verdict = judge(options.file.read_text(), SUBJECTS[name])
        print(f"{name}: {verdict.kind} {verdict.symptom}\n{verdict.detail}".strip())
    else:
        print(Survey(name, SUBJECTS[name], range(*options.seeds), options.examples).report(), flush=True)
