"""Random programs hold every wrapper to its plain twin.

A program is the text of a model's forward and of its caller, drawn by seed from the tables in `statements.py`. One
that plain PyTorch rejects is skipped. Otherwise the wrapper must give the twin's results, arguments, gradients and
state, or abreast itself must raise or warn. A failure is shrunk, and printed as a program:

    python tests/programs 'Ensemble*' --seeds 0 500       # the failures among these seeds, grouped by symptom
    python tests/programs DataParallel --file program.py  # one that was printed, and perhaps edited
    python tests/programs DataParallel-ranks              # on two gloo ranks, which no wildcard selects

The subjects named compile-* have the model compiled, and those named compile_step-* the whole caller. Their twin is the
same wrapper run eagerly, and a program runs for several rounds, so that it is replayed.

Backward runs on one thread and the programs draw no random numbers, so this shows neither races nor wrong draws.
"""

import pytest
import torch
from programs import statements
from programs.generator import generate, shrink, source
from programs.subjects import COMPILED, DEALT, SUBJECTS, Single, Subject
from programs.survey import Survey, on_two_ranks, survey_on_a_rank
from programs.verdicts import judge

import abreast

pytestmark = pytest.mark.usefixtures("float64")

QUICK = range(32)
LONG = [range(start, start + 250) for start in range(QUICK.stop, 1000, 250)]

#: Of the programs that PyTorch accepts, the least shares that are equal, and that are also spread, fused or replayed.
FLOORS = {
    "DataParallel": (0.75, 0.65),
    "ModelParallel": (0.75, 0.7),
    "Ensemble": (0.8, 0.5),
    "call_each": (0.8, 0.3),
    "DataParallel(Ensemble)": (0.8, 0.45),
    "ModelParallel(Ensemble)": (0.8, 0.45),
    "compile": (0.9, 0.25),
    "compile_step": (0.9, 0.4),
}


def check(survey):
    if survey.failures:
        raise AssertionError(survey.report())
    equal, parallel = FLOORS.get(survey.name) or FLOORS[survey.name.partition("-")[0]]
    accepted = survey.total - survey.counts["skipped"]
    assert accepted >= 0.5 * survey.total, survey.summary()
    assert survey.counts["equal"] >= equal * accepted, survey.summary()
    assert survey.counts["parallel"] >= parallel * accepted, survey.summary()


@pytest.mark.parametrize("name", [name for name in SUBJECTS if name not in COMPILED])
@pytest.mark.parametrize("seeds", [QUICK, *(pytest.param(seeds, marks=pytest.mark.sweep) for seeds in LONG)], ids=str)
def test_a_wrapper_equals_its_twin(name, seeds):
    check(Survey(name, SUBJECTS[name], seeds))


@pytest.mark.sweep
@pytest.mark.parametrize("name", DEALT)
@pytest.mark.parametrize("seeds", [range(250), range(250, 500)], ids=str)
def test_members_over_devices_equal_the_loop(name, seeds):
    check(Survey(name, DEALT[name], seeds))


@pytest.mark.parametrize(
    ("name", "seeds"),
    [
        *((name, range(8)) for name in ("compile-Ensemble", "compile_step-plain")),
        *(pytest.param(name, range(8, 158), marks=[pytest.mark.sweep, pytest.mark.timeout(900)]) for name in COMPILED),
    ],
    ids=str,
)
def test_a_compiled_call_equals_the_eager_one(name, seeds):
    check(Survey(name, SUBJECTS[name], seeds))


def check_on_a_rank(seeds):
    check(survey_on_a_rank(seeds))


@pytest.mark.sweep
@pytest.mark.parametrize(
    "seeds", [range(start, start + 50) for start in range(0, 300, 50)], ids="DataParallel-{}".format
)
def test_two_ranks_equal_the_twin(seeds):
    on_two_ranks(check_on_a_rank, seeds=seeds)


# The judge itself, on wrappers with a known fault.

PROGRAM = """
def forward(self, x, y):
    x.mul_(2)
    return self.norm(self.first(x)), y

def caller(model, x, y, see):
    x = x * 1
    p, q = model(x, y)
    backward(score(p, q))
    see(p, q, x)
"""


def faulty(call):
    """A wrapper that runs `call(net, x, y)`."""

    class Faulty(Single):
        def forward(self, x, y):
            return call(self.model, x, y)

    return Subject(Faulty, [Single], lambda ours, plain: True)


def warns_of_a_slow_path(net, x, y):
    abreast._explain.report.warn_once("This is slow.")
    return net(x + 1, y)


def warns_of_a_difference(net, x, y):
    abreast._explain.report.warn_once("This differs.", category=UserWarning)
    return net(x + 1, y)


@pytest.mark.parametrize(
    ("call", "kind"),
    [
        pytest.param(lambda net, x, y: net(x, y), "equal", id="right"),
        pytest.param(lambda net, x, y: net(x.clone(), y), "failed", id="loses a write"),
        pytest.param(lambda net, x, y: net(x, y.detach()), "failed", id="loses a gradient"),
        pytest.param(lambda net, x, y: (net.norm(y), net(x, y))[1], "failed", id="updates a buffer twice"),
        pytest.param(lambda net, x, y: net(x, y * (1 + 1e-7)), "failed", id="is a little off"),
        pytest.param(lambda net, x, y: abreast.call_each(net, {"gain": x[:2]}, x[:, :3], y), "failed", id="crashes"),
        pytest.param(lambda net, x, y: torch.nn.Dropout(2), "failed", id="torch raises"),
        pytest.param(lambda net, x, y: abreast.call_each(net, {}, x, y), "refused", id="refuses"),
        pytest.param(warns_of_a_slow_path, "failed", id="warns of a slow path"),
        pytest.param(warns_of_a_difference, "warned", id="warns of a difference"),
    ],
)
def test_the_verdict_on_a_known_fault(call, kind):
    assert judge(PROGRAM, faulty(call)).kind == kind


def test_every_template_is_in_a_program_that_pytorch_accepts():
    """A line with a mistake in it would only ever be skipped."""
    tables = [getattr(statements, name) for name in ("RETURN", "PREPARE", "ARGUMENTS", "BEFORE", "CALL", "AFTER")]
    missing, plain = set().union(*statements.FORWARD, *tables), faulty(lambda net, x, y: net(x, y))
    for program in map(generate, range(2000)):
        templates = {statement.template for statement in program}
        if templates & missing and judge(source(program), plain).kind == "equal":
            missing -= templates
    assert not missing


def test_shrinking_keeps_only_what_fails():
    program = generate(0)
    assert program == generate(0) != generate(1)
    assert source(shrink(program, lambda text: "c = x + y" in text)).splitlines()[:3] == [
        "def forward(self, x, y):",
        "    c = x + y",
        "    return a, b",
    ]
