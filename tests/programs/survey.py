"""Many programs under one wrapper: the share of each verdict, and the failures, shrunk and grouped by symptom."""

from collections import Counter, defaultdict
from contextlib import closing
from textwrap import indent

import torch.distributed as dist
from programs.generator import generate, shrink, source
from programs.subjects import ON_RANKS
from programs.verdicts import judge

from helpers.ranks import Pool, on_every_rank

RANKS = "DataParallel-ranks"


class Survey:
    """Each name has programs of its own. Shrinking is slow, so only `examples` failures of a symptom are shown."""

    def __init__(self, name, subject, seeds, examples=2, judge=judge):
        self.name, self.counts, self.failures = name, Counter(), defaultdict(list)
        self.subject, self.examples, self.judge = subject, examples, judge
        for seed in seeds:
            verdict = judge(source(self.program(seed)), subject)
            self.counts.update([verdict.kind, *["parallel"] * verdict.parallel])
            if verdict.kind == "failed":
                self.failures[verdict.symptom].append(seed)
        self.total = len(seeds)

    def program(self, seed):
        return generate(f"{self.name} {seed}", self.subject.longest)

    def shrunk(self, seed, symptom):
        return source(shrink(self.program(seed), lambda text: self.judge(text, self.subject).symptom == symptom))

    def summary(self):
        kinds = "skipped", "equal", "parallel", "refused", "warned", "failed"
        return f"{self.name}: {self.total} programs, " + ", ".join(f"{self.counts[kind]} {kind}" for kind in kinds)

    def report(self):
        lines = [self.summary()]
        for symptom, seeds in self.failures.items():
            lines.append(f"\n=== {symptom} (seeds {', '.join(map(str, seeds))})")
            for text, seed in {self.shrunk(seed, symptom): seed for seed in seeds[: self.examples]}.items():
                detail = indent(self.judge(text, self.subject).detail, "# ")
                lines.append(f"\n# {self.name}, seed {seed}\n{text}{detail}")
        return "\n".join(lines)


def _judge_together(text, subject):
    """One verdict for all ranks, so that they go on to the same program."""
    verdicts = on_every_rank(judge(text, subject))
    return next((verdict for verdict in verdicts if verdict.kind == "failed"), verdicts[0])


def survey_on_a_rank(seeds, examples=2):
    return Survey(RANKS, ON_RANKS, seeds, examples, _judge_together)


def print_on_a_rank(seeds, examples):
    report = survey_on_a_rank(seeds, examples).report()
    if dist.get_rank() == 0:
        print(report, flush=True)


def on_two_ranks(function, **arguments):
    with closing(Pool(2)) as pool:
        pool.run(function.__code__.co_filename, function.__name__, arguments, limit=120 + 5 * len(arguments["seeds"]))
