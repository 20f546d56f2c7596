"""Running one program under a wrapper and under its twin, and judging the two."""

import dis
import itertools
import linecache
import re
import sys
import traceback
import warnings
from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from unittest import mock

import torch
from programs import parts
from programs.subjects import Single, Unstacked
from torch.utils.checkpoint import checkpoint

import abreast
from abreast._explain import report

from helpers.steps import counting_replays

SOURCE = str(Path(abreast.__file__).parent)
FILE = "<program>"
#: As a share of the tensor's largest element, or of 1.
TOLERANCE = 1e-9


@dataclass
class Work:
    """How often forward's Python ran, and the FLOPs by device."""

    runs: int = 0
    flops: Counter = field(default_factory=Counter)
    #: Whether it has changed the history of an argument, and whether it has begun while it was under way.
    wrote_argument: bool = False
    nested: bool = False
    #: How many compiled calls the last round has replayed.
    replays: int = 0


@dataclass(frozen=True)
class Verdict:
    """`kind` is skipped, equal, refused, warned or failed. Failures with one `symptom` may well have one cause."""

    kind: str
    symptom: str = ""
    detail: str = ""
    parallel: bool = False


def _snapshot(value):
    value = value.clone() if isinstance(value, Unstacked) else value
    return abreast.gather(value).detach().cpu().clone() if isinstance(value, torch.Tensor) else value


def _run(text, build, subject):
    """All that can be seen after the program, by name, and the work that it took."""
    names, work, running, found = dict(vars(parts)), Work(), [], {}
    linecache.cache[FILE] = (len(text), None, text.splitlines(keepends=True), FILE)
    exec(compile(text, FILE, "exec"), names)

    class Model(parts.Net):
        def forward(self, x, y):
            work.runs += 1
            if build is subject.wrapped:
                return names["forward"](self, x, y)
            work.nested |= bool(running)
            running.append(before := (x.grad_fn, y.grad_fn))
            try:
                return names["forward"](self, x, y)
            finally:
                running.pop()
                work.wrote_argument |= before != (x.grad_fn, y.grad_fn)

    if subject.rounds > 1:  # To count its runs would be a side effect, which is not replayed.
        Model.forward = names["forward"]

    def caller(x, y):
        seen = []
        names["caller"](model, x, y, lambda *values: seen.extend(map(_snapshot, values)))
        return seen

    def make(seed):
        net = Model(seed)
        names.get("prepare", id)(net)
        return net

    model = build(make)
    torch.manual_seed(100)
    call = subject.around_caller(caller) if build is subject.wrapped else caller
    for turn in range(subject.rounds):
        if turn:
            parts.descend(model)
        shape = *subject.leading, parts.ROWS, parts.WIDTH
        x, y = (torch.randn(shape).to(subject.device).requires_grad_() for _ in range(2))
        with subject.meter() as meter, counting_replays() as replays:
            now = {f"seen[{index}]": value for index, value in enumerate(call(x, y))}
        work.flops, work.replays = meter.flops if meter else Counter(), replays()
        now |= {"x": x, "y": y, "x.grad": x.grad, "y.grad": y.grad}
        now |= model.state(sorted(set(re.findall(r"\b(?:kept|caught|retained)\d+", text))))
        found |= {f"round {turn}: " * bool(turn) + name: _snapshot(value) for name, value in now.items()}
    return found, work


def _difference(ours, plain):
    if not isinstance(ours, torch.Tensor) or not isinstance(plain, torch.Tensor):
        if type(ours) is type(plain) and ours == plain:
            return None
        return "is None" if ours is None else "is not None" if plain is None else "differs"
    if ours.shape != plain.shape or ours.dtype != plain.dtype:
        return "has another shape or dtype"
    return None if (ours - plain).abs().max() <= TOLERANCE * max(1, plain.abs().max()) else "differs"


def _compare(ours, plain):
    """A failure, or None."""
    wrong = {name: how for name in plain | ours if (how := _difference(ours.get(name), plain.get(name)))}
    if not wrong:
        return None
    name = min(wrong, key=lambda name: name.endswith(".grad"))  # A wrong value explains a wrong gradient.
    what = "a gradient" if name.endswith(".grad") else "what the caller sees" if "[" in name else "state"
    ours, plain, where = ours.get(name), plain.get(name), ""
    if wrong[name] == "differs" and isinstance(ours, torch.Tensor) and isinstance(plain, torch.Tensor):
        where = [int(i) for i in torch.unravel_index((ours - plain).abs().argmax(), ours.shape)]
        ours, plain = ours[tuple(where)].item(), plain[tuple(where)].item()
    ours, plain = (f"{x.dtype} {list(x.shape)}" if isinstance(x, torch.Tensor) else x for x in (ours, plain))
    detail = f"{name}{where} is {ours}, and should be {plain}. Wrong: {', '.join(list(wrong)[:20])}"
    return Verdict("failed", f"{what} {wrong[name]}", detail)


def is_refusal(error):
    """Whether a `raise` statement of abreast made this error for the user, as no `assert` or inner signal is."""
    last = error.__traceback__
    while last.tb_next is not None:
        last = last.tb_next
    code = last.tb_frame.f_code
    is_raised = code.co_filename.startswith(SOURCE) and dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return is_raised and isinstance(error, (RuntimeError, ValueError, TypeError)) and bool(error.args)


def _crash(error):
    frames = traceback.extract_tb(error.__traceback__)
    shown = [frame for frame in frames if frame.filename == FILE][-1:]
    shown += [frame for frame in frames if frame.filename.startswith(SOURCE)][-3:]
    lines = [f"{frame.filename.replace(SOURCE, 'abreast')}:{frame.lineno}: {frame.line}" for frame in shown]
    symptom = f"{type(error).__name__}: {re.sub(r'[0-9]+', '#', str(error)).partition(chr(10))[0][:90]}"
    return Verdict("failed", symptom, "\n".join([*lines, repr(error)[:300]]))


@contextmanager
def _own_warnings():
    """Lists the warnings that abreast's own code gives, but for those of slow paths. Silences all."""
    given = []

    def warn(message, category=UserWarning, *args, **kwargs):
        if sys._getframe(1).f_code.co_filename.startswith(SOURCE) and category is not abreast.SlowPathWarning:
            given.append(str(message))

    report._warned.clear()
    with warnings.catch_warnings(), mock.patch.multiple(warnings, warn=warn, warn_explicit=warn):
        warnings.simplefilter("ignore")
        yield given


def _twin(text, build, subject):
    """A plain run, or None if PyTorch rejects the program."""
    if "torch.func.jvp" in text and ".data = " in text:  # torch 2.13 accepts this, and then segfaults.
        return None
    try:
        found, work = _run(text, build, subject)
    except Exception:
        return None
    is_finite = all(value.isfinite().all() for value in found.values() if isinstance(value, torch.Tensor))
    return (found, work) if is_finite else None


@contextmanager
def _without_checkpoints():
    def call(function, *args, use_reentrant):
        return checkpoint(function, *args, use_reentrant=True) if use_reentrant else function(*args)

    with mock.patch.object(parts, "checkpoint", call), parts.saving_copies():
        yield


def _is_allowed(found, text, subject):
    """Whether `found` equals any of the twins, also if their backward uses tensors as they were when saved.

    That differs only after a write that autograd cannot see, as through `.data` or inside a checkpoint, which
    recomputes the write too. Either value will do, but no mixture.
    """
    for build, context in itertools.product(subject.twins, [nullcontext, parts.saving_copies, _without_checkpoints]):
        with context():
            twin = _twin(text, build, subject)
        if twin is not None and _compare(found, twin[0]) is None:
            return True
    return False


def _is_ambiguous(twin, text, subject):
    """Whether it has several rounds, each of which may take either of the values that `_is_allowed` accepts."""
    with parts.saving_copies():
        other = _twin(text, subject.twins[0], subject) if subject.rounds > 1 else None
    return other is not None and _compare(other[0], twin[0]) is not None


def _is_an_effect_of_looping(found, twin, text, subject):
    """Whether the twin's answer comes from how the loop is written, where a lone member would have another.

    A member's own gradient, inside the caller's checkpoint, recomputes the whole loop. And a write to `xs[i]` enters
    the history of all later members' rows, which then depends on their order, and leads zeros to unused weights.
    It also takes the hooks off that row.
    """
    plain, work = twin
    if subject.without_views and "hook(" in text:
        other = _twin(text, subject.without_views, subject)
        if other is not None and _compare(found, other[0]) is None:
            return True
    if subject.backwards is None or work.nested or not (subject.leading and work.wrote_argument):
        return subject.backwards is not None and work.nested
    for other, _ in filter(None, (_twin(text, build, subject) for build in subject.twins)):
        zeros = [name for name, x in other.items() if found.get(name) is None and torch.is_tensor(x) and not x.any()]
        if _compare(found, other | dict.fromkeys(zeros)) is None:
            return True
    other = _twin(text, subject.backwards, subject)
    return other is not None and _compare(other[0], plain) is not None


def judge(text, subject):
    """The verdict on a program's text. The default dtype must be float64."""
    # With autograd's threads, the order of hooks on different devices would change from run to run.
    with _own_warnings() as warned, torch.autograd.set_multithreading_enabled(False):
        if (twin := _twin(text, subject.twins[0], subject)) is None:
            return Verdict("skipped")
        try:
            found, work = _run(text, subject.wrapped, subject)
        except BaseException as error:
            if not isinstance(error, Exception) and not type(error).__module__.startswith("abreast"):
                raise  # Ctrl-C, as opposed to an inner signal that has escaped.
            if is_refusal(error):
                return Verdict("refused", detail=str(error))
            failure = _crash(error)
        else:
            if (failure := _compare(found, twin[0])) is None or _is_allowed(found, text, subject):
                return Verdict("equal", parallel=subject.parallel(work, twin[1]))
            if _is_an_effect_of_looping(found, twin, text, subject) or _is_ambiguous(twin, text, subject):
                return Verdict("skipped")
        if warned:
            return Verdict("warned", detail=warned[0])
        # A loop's copies allow what PyTorch rejects in a single model, such as a write to a leaf.
        return failure if _twin(text, Single, replace(subject, device="cpu", leading=())) else Verdict("skipped")
