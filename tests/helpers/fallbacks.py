"""The checked-in lists of the paths that PyTorch's samples take, so that a rule that stops working fails a test."""

import os
import re
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import torch

from abreast._explain import report as reports
from abreast._explain.meter import Meter

_PINNED = re.search(r"^torch==(\S+)", (Path(__file__).parents[2] / "constraints.txt").read_text(), re.M)[1]
#: Another torch has other samples and other operators, and its vmap takes others.
IS_PINNED = torch.__version__.partition("+")[0] == _PINNED
_REWRITE = "REWRITE_FALLBACKS"


@contextmanager
def slow_paths():
    """`abreast.explain` without its meter, which would slow a sweep down."""
    report = reports.Report(Meter())
    reports._reports.append(report)
    try:
        yield report
    finally:
        reports._reports.remove(report)


class Paths(Counter):
    """How many of an operator's cases took each path. "refused" counts those that plain torch does not take."""

    def words(self):
        return {f"refused={count}" if path == "refused" else path for path, count in self.items() if count}


class FallbackList:
    """A file of comments, then a line for each operator: its name, a colon and the words of its `Paths`."""

    def __init__(self, file):
        self.file = file

    def _read(self):
        lines = self.file.read_text().splitlines()
        entries = (line.partition(":") for line in lines if not line.startswith("#"))
        return [line for line in lines if line.startswith("#")], {name: set(rest.split()) for name, _, rest in entries}

    def names(self):
        return set(self._read()[1])

    def hold(self, name, paths, *, whole):
        """Fail unless `paths` are as listed. With only some of the samples, not `whole`, fewer may have been taken."""
        comments, entries = self._read()
        if whole and os.environ.get(_REWRITE):
            entries[name] = paths.words()
            lines = [" ".join([f"{key}:", *sorted(words)]) for key, words in sorted(entries.items())]
            self.file.write_text("\n".join([*comments, *lines, ""]))
            return
        seen, listed = paths.words(), entries.get(name)
        if not IS_PINNED:
            fits = listed is None or bool(_slow(listed)) or not _slow(seen)
        elif whole or listed is None:
            fits = seen == listed
        else:
            fits = _kinds(seen) <= _kinds(listed)
        assert fits, (
            f"{name} took the paths {dict(paths)}, but {self.file.name} lists {listed}. If that is meant, rewrite the "
            f"list with `{_REWRITE}=1 make sweep`."
        )


def _kinds(words):
    return {word.partition("=")[0] for word in words}


def _slow(words):
    return _kinds(words) - {"rules", "refused"}
