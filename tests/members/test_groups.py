"""Members that part ways, and go on in groups."""

import copy
import itertools
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast
from abreast import DataParallel, Ensemble, ModelParallel, each

from helpers.members import Model, assert_members_match, nets, seen_by, watched
from helpers.steps import Twins, slow_path_warnings
from helpers.twins import assert_same, probe, sim

pytestmark = pytest.mark.usefixtures("float64")
KINDS = (0, 1, 1, 0, 1, 1, 0, 1)


def joined(results):
    first = results[0]
    if isinstance(first, tuple):
        return tuple(joined(column) for column in zip(*results, strict=True))
    if isinstance(first, torch.Tensor):
        return torch.stack(results) if all(x.shape == first.shape for x in results) else list(results)
    return first if all(x == first for x in results) else list(results)


def check(members, *args, how="in 2 groups", wrap=lambda ensemble: ensemble, chosen=None, warns=True):
    model = wrap(Ensemble(members))
    for _ in range(2):
        actual, report, caught = watched(model if chosen is None else model.subset(chosen), *args)
        places = enumerate(chosen or range(len(members)))
        expected = joined([members[index](*seen_by(args, place)) for place, index in places])
        assert type(actual) is type(expected)
        assert_same(actual, expected)
        (fallback,) = [x for x in report.fallbacks if x.operator == "the whole call"]
        assert fallback.how.startswith(f"ran {how},")
        assert len(caught) == warns
        probe(actual).backward()
        probe(expected).backward()
        assert_members_match(model, members)
    return model


def members_of(forward, kinds=KINDS, **parts):
    def make(index, kind):
        layers = dict(a=nn.Linear(4, 4), b=nn.Linear(4, 4), norm=nn.BatchNorm1d(4))
        member = Model(forward, kind="ab"[kind], index=index, **layers, **copy.deepcopy(parts))
        member.register_buffer("flag", torch.tensor(kind))
        return member

    return list(itertools.starmap(make, enumerate(kinds)))


def folds(sizes=(6, 6, 6, 5, 5, 5, 5, 6, 5, 5)):
    return each([torch.randn(size, 4) for size in sizes])


def test_ten_folds_of_two_sizes_are_two_calls_and_give_a_list():
    calls = []
    ensemble = check(nets(10), folds(), warns=False)
    ensemble.head.register_forward_hook(lambda module, args, y: calls.append(len(y)))
    with torch.no_grad():
        assert [len(y) for y in ensemble(folds())] == [6, 6, 6, 5, 5, 5, 5, 6, 5, 5]
    assert calls == [6, 5]


def test_folds_with_labels_numbers_and_results_of_each_kind():
    def forward(self, x, rest, shift):
        y = self.a(x) * rest["scale"] + shift
        return y, F.mse_loss(y, rest["y"]), len(x), self.index * 2, None, shift * 2

    xs = folds((3, 2, 3, 2, 3, 3, 3, 2))
    rest = each([{"y": torch.randn_like(x), "scale": i + 0.5} for i, x in enumerate(xs[0])])
    check(members_of(forward), xs, rest, each(torch.randn(8, 4, requires_grad=True)), warns=False)


@pytest.mark.parametrize("fuse", [True, False])
def test_results_that_all_differ_in_shape_are_a_list_too(fuse):
    members, xs = nets(), folds((2, 3, 4))
    assert_same(watched(Ensemble(members, fuse=fuse), xs)[0], [m(x) for m, x in zip(members, xs[0], strict=True)])


PARTING = {
    "an attribute": lambda self, x: self.norm(self.a(x) if self.kind == "a" else self.b(x)),
    "a branch on data": lambda self, x: self.norm(self.a(self.norm(x)) if self.flag else self.b(x)),
    "an item": lambda self, x: self.a(x)[: self.flag.item() + 1],
    "a branch on a number": lambda self, x: self.a(x) * self.index if self.index > 2 else self.b(x),
    "a function of a number": lambda self, x: self.a(x) * math.sqrt(self.index % 2 + 1),
    "a checkpoint": lambda self, x: checkpoint(lambda x: getattr(self, self.kind)(x).tanh(), x, use_reentrant=False),
}


@pytest.mark.parametrize("name", PARTING)
def test_members_in_two_classes(name):
    check(members_of(PARTING[name]), each(torch.randn(8, 5, 4)))


def test_a_group_may_part_again():
    def forward(self, x):
        y = self.norm(self.a(x) if self.kind == "a" else self.b(x))
        return y if self.kind == "a" or self.index < 4 else -y

    check(members_of(forward), torch.randn(5, 4), how="in 3 groups")
    check(members_of(lambda self, x: self.norm(x) * int(self.flag) * float(self.index)), torch.randn(5, 4), how=LOOP)


LOOP = "member by member"


def test_a_subset_parts_and_so_do_modes():
    check(members_of(PARTING["an attribute"]), each(torch.randn(4, 5, 4)), chosen=[7, 0, 3, 2])
    check([nn.BatchNorm1d(4).train(bool(kind)) for kind in KINDS], torch.randn(5, 4))


def test_attributes_that_groups_change():
    def forward(self, x):
        self.calls += 1 if self.kind == "a" else self.index
        self.log.append(self.kind)
        return self.a(x)

    members = members_of(forward, calls=0, log=[])
    ensemble = check(members, torch.randn(5, 4))
    for index, member in enumerate(members):
        assert (ensemble.member(index).calls, ensemble.member(index).log) == (member.calls, member.log)


def add_hook(self, x):
    self.b.register_forward_hook(lambda module, args, y: y * 2)


@pytest.mark.parametrize(
    "effect",
    [
        lambda self, x: setattr(self, "kept", self.a(x)),
        lambda self, x: setattr(self, "flag", self.flag + 0),
        lambda self, x: torch.manual_seed(self.index),
        lambda self, x: self.b.weight.data.mul_(2),
        add_hook,
    ],
)
def test_if_the_last_group_cannot_run_as_one_then_the_first_is_undone(effect):
    def forward(self, x):
        y = self.norm(self.a(x))
        self.norm.num_batches_tracked.add_(5)
        if self.kind == "b":
            effect(self, x)
        return self.b(y)

    check(members_of(forward), torch.randn(5, 4), how=LOOP)


def test_every_members_write_to_a_weight_is_kept():
    def forward(self, x):
        getattr(self, self.kind).bias.data.add_(1)
        self.norm.weight.data.mul_(2)
        return self.a(x)

    check(members_of(forward), torch.randn(5, 4), how=LOOP)


def test_numbers_that_give_other_shapes():
    check([nn.Conv1d(2, 2, 3, stride=kind + 1) for kind in KINDS], torch.randn(3, 2, 9))


def test_writes_to_arguments_reach_the_caller():
    def forward(self, x, seen):
        if self.kind == "b":
            x.mul_(2)
        seen.append(1)
        return self.a(x)

    xs, seen = torch.ones(8, 4), []
    watched(Ensemble(members_of(forward)), each(xs), seen)
    assert (xs[:, 0].tolist(), seen) == ([kind + 1 for kind in KINDS], [1] * 8)


def test_results_of_two_structures():
    members = members_of(lambda self, x: self.a(x) if self.kind == "a" else None)
    result = watched(Ensemble(members), x := torch.randn(4))[0]
    assert_same(result, [member(x) for member in members])


def test_a_branch_on_a_draw_keeps_its_odds():
    ensemble = Ensemble([Model(lambda self: torch.ones(()) if torch.rand(()) < 0.5 else torch.zeros(()))] * 4)
    with slow_path_warnings(), abreast.explain() as report:
        for _ in range(10):
            ensemble()
    assert report.fallbacks
    assert not any("groups" in fallback.how for fallback in report.fallbacks)


@pytest.mark.parametrize("sizes", [(3,) * 8, (3, 2, 2, 3, 2, 2, 3, 2)])
def test_one_result_is_differentiated_by_another(sizes):
    def forward(self, x):
        hidden = getattr(self, self.kind)(x)
        return hidden, self.b(hidden).square().sum()

    members, xs = members_of(forward), folds(sizes)
    hidden, y = watched(Ensemble(members), xs)[0]
    actual = torch.autograd.grad(y.sum(), hidden)
    expected = [torch.autograd.grad(*member(x)[::-1])[0] for member, x in zip(members, xs[0], strict=True)]
    assert_same(list(actual if isinstance(hidden, list) else actual[0]), expected)


@pytest.mark.filterwarnings("ignore::abreast.SlowPathWarning")
@pytest.mark.parametrize("hooked", [False, True])
def test_a_member_whose_item_is_left_out_of_the_loss_is_not_stepped(hooked):
    members = [Model(lambda self, x: (y := self.a(x), y.sum()), a=nn.Linear(4, 2)) for _ in range(6)]
    ensemble, xs = Ensemble(members), folds((3, 2, 3, 3, 2, 3))
    if hooked:
        ensemble.a.register_forward_hook(lambda *_: None)
    optimizers = (
        abreast.optim.Adam(ensemble.parameters(), 0.1),
        torch.optim.Adam(nn.ModuleList(members).parameters(), 0.1),
    )
    for used, with_sums in [(range(6), False), ([0, 2], False), ([1, 4, 5], False), ([3], True), ([1], False)]:
        results = ensemble(xs), joined([member(x) for member, x in zip(members, xs[0], strict=True)])
        for optimizer, (ys, sums) in zip(optimizers, results, strict=True):
            optimizer.zero_grad()
            (sum(ys[index].square().sum() for index in used) + (sums[0] if with_sums else 0)).backward()
            optimizer.step()
        assert_members_match(ensemble, members)


def test_distributions_of_two_shapes_raise():
    members = members_of(lambda self, x: torch.distributions.Normal(self.a(x), 1.0))
    with pytest.raises(ValueError, match="Normals that differ in their shapes"):
        Ensemble(members)(folds((2, 3) * 4))


def test_with_a_trunk():
    trunk = nn.Linear(4, 4)
    members = [Model(lambda self, x: self.head(self.trunk(x)), trunk=trunk, head=nn.Linear(4, 2)) for _ in range(4)]
    ensemble, xs = Ensemble(members, shared=["trunk"]), folds((2, 3, 3, 2))
    actual, expected = ensemble(xs), [member(x) for member, x in zip(members, xs[0], strict=True)]
    assert_same(actual, expected)
    probe(actual).backward()
    probe(expected).backward()
    assert_same(ensemble.trunk.weight.grad, trunk.weight.grad)


@pytest.mark.parametrize(
    "wrap", [lambda ensemble: DataParallel(ensemble, sim(2)), lambda ensemble: ModelParallel(ensemble, {"": 0, "b": 1})]
)
def test_over_devices(wrap):
    def forward(self, x):
        return self.norm(self.a(self.b(x)) if self.flag else self.b(self.a(x)))

    check(members_of(forward), each(torch.randn(8, 6, 4)), wrap=wrap)
    check(members_of(lambda self, x: self.b(self.norm(self.a(x)))), folds((6, 5) * 4), wrap=wrap, warns=False)


def test_copies_and_export():
    members, xs = [member.eval() for member in nets(4)], folds((2, 3, 3, 2))
    ensemble, expected = Ensemble(members), [member(x) for member, x in zip(members, xs[0], strict=True)]
    for twin in (copy.deepcopy(ensemble), pickle.loads(pickle.dumps(ensemble))):
        assert_same(twin(xs), expected)
    with slow_path_warnings():
        assert_same(torch.export.export(ensemble, (xs,)).module()(xs), expected)


def test_a_compiled_step_on_folds():
    def make_step(run):
        def step(xs):
            run.optimizer.zero_grad()
            loss = sum(y.square().mean() for y in run.model(each(xs)))
            loss.backward()
            run.optimizer.step()
            return loss

        return step

    twins = Twins(make_step, Ensemble(nets(4)), lambda parameters: abreast.optim.Adam(parameters, [0.01, 0.02] * 2))
    assert twins.train(lambda: folds((4, 5, 5, 4)))


def test_a_compiled_step_of_two_kinds():
    members = [nn.Sequential(nn.Linear(4, 2), nn.GELU(way)) for way in ("none", "tanh") * 2]
    with slow_path_warnings() as caught:
        assert Twins(model=Ensemble(members), optimizer=lambda parameters: torch.optim.SGD(parameters, 0.1)).train()
    assert all("in groups" in str(warning.message) for warning in caught)
