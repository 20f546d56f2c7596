"""`devices=` in one process: the loop's answer, with each member's work and memory on its own device."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

import abreast
from abreast import Ensemble, each, optim

import simdevices
from helpers import dealt
from helpers.members import Model, assert_members_match, check, loop, mlp, nets
from helpers.populations import Population, normed
from helpers.steps import WARM_UP, counting_replays
from helpers.twins import assert_same

pytestmark = pytest.mark.usefixtures("float64")

TWO, THREE, FOUR = (["sim:0", "sim:1", "sim:2", "sim:3"][:count] for count in (2, 3, 4))


@pytest.mark.parametrize("devices", [THREE, ["cpu", "cpu"], pytest.param(["sim:1"], marks=pytest.mark.sweep)], ids=str)
@pytest.mark.parametrize("case", dealt.CASES, ids=lambda case: case.__name__)
def test_the_loops_answer(case, devices):
    case(devices)


@pytest.mark.parametrize("name", dealt.OPTIMIZERS)
def test_members_come_and_go(name):
    dealt.members_come_and_go(THREE, name)


def between_devices(log):
    return sum(size for link, size in log.copied_bytes.items() if "cpu" not in link)


def trunk_and_heads(count, trunk):
    return [nn.Sequential(nn.Linear(64, 64), trunk, nn.ReLU(), nn.Linear(64, 1)) for _ in range(count)]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", ["AdamW", "torch", "PerMember"])
def test_only_results_cross_a_link_in_a_step(name, compiled):
    members = trunk_and_heads(7, nn.Linear(64, 64).requires_grad_(False))
    ensemble = Ensemble(members, shared="frozen", devices=THREE)

    def stock(model, *_):
        return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.01)

    makers = {
        "AdamW": lambda e: optim.AdamW(e.parameters(), [0.01] * 7),
        "PerMember": lambda e: optim.PerMember(e, stock),
    }
    optimizer, optimizers = makers.get(name, stock)(ensemble), list(map(stock, members))

    def step(x):
        optimizer.zero_grad()
        ensemble(x).square().sum().backward()
        optim.clip_grad_norm_([p for p in ensemble.parameters() if p.requires_grad], 1.0)
        optimizer.step()

    step = abreast.compile(step, backend="eager") if compiled and name != "PerMember" else step
    with counting_replays() as replays:
        for index in range(WARM_UP + 2 if compiled else 3):
            if index == (WARM_UP if compiled else 1):  # A write that no version counts must reach the trunk's copies.
                for model in (ensemble, members[0]):
                    model.get_parameter("1.weight").data.mul_(0.5)
            x = torch.randn(2, 64)
            with simdevices.record() as log:
                step(x)
            for member, own in zip(members, optimizers, strict=True):
                own.zero_grad()
                member(x).square().sum().backward()
                nn.utils.clip_grad_norm_(member.parameters(), 1.0)
                own.step()
    assert (replays() > 1) == (compiled and name != "PerMember")
    assert_same(ensemble(x), loop(members, x))
    assert between_devices(log) < members[0][3].weight.nbytes
    assert [7 * log.flops[device] // log.flops.total() for device in THREE] == [3, 2, 2]


def test_a_population_that_fits_no_device_is_built_trained_saved_and_selected():
    size = 256 * 256 * 8
    start = {device: torch.sim.memory_allocated(device) for device in FOUR}

    def peak():
        peaks = [torch.sim.max_memory_allocated(device) - start[device] for device in FOUR]
        for device in FOUR:
            torch.sim.reset_peak_memory_stats(device)
        return max(peaks) / size

    peak()
    ensemble = Ensemble((mlp(*[256] * 5).to("sim:0") for _ in range(16)), devices=FOUR)  # 64 weights of that size.
    assert peak() < 16 * 1.8
    optimizer = optim.SGD(ensemble.parameters(), 0.1, momentum=0.9)
    ensemble(torch.randn(2, 256)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    assert peak() < 3 * 16 * 1.2
    torch.save([ensemble.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    assert peak() < 3 * 16 * 1.05
    states = torch.load(io.BytesIO(file.getvalue()))
    ensemble.load_state_dict(states[0])
    optimizer.load_state_dict(states[1])
    assert peak() < 3 * 16 * 1.2


@pytest.mark.parametrize("name", ["AdamW", "SGD", "PerMember", "stock"])
@pytest.mark.parametrize(("saved", "resumed"), [(FOUR, THREE), (FOUR, None), (None, TWO)], ids=["4-3", "4-0", "0-2"])
def test_a_run_resumes_on_other_devices(name, saved, resumed):
    run = Population(dealt.OPTIMIZERS[name], normed, devices=saved)
    run.step(times=2)
    torch.save([run.model.state_dict(), run.optimizer.state_dict()], file := io.BytesIO())
    weights, state = torch.load(io.BytesIO(file.getvalue()))
    assert {type(x) for x in weights.values()} == {torch.Tensor}
    run.model = Ensemble([normed(i) for i in range(4)], devices=resumed)
    run.optimizer = run.make(run.model)
    run.model.load_state_dict(weights)
    run.optimizer.load_state_dict(state)
    run.step(times=2)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["deepcopy", "pickle"])
def test_copies_go_on_training(clone):
    run = Population(devices=THREE)
    run.step()
    original, before = run.model, abreast.gather(run.model.state_dict())
    run.model, run.optimizer = clone((run.model, run.optimizer))
    run.step(times=2)
    assert run.model.get_parameter("0.weight").slots == (0, 1, 2)
    assert_same(abreast.gather(original.state_dict()), before)


def test_to_keeps_it_dealt_unless_it_names_another_kind_of_device():
    members, x = nets(5), torch.randn(6, 4)
    ensemble = Ensemble(members, devices=THREE)
    weight = ensemble.head.weight
    assert ensemble.to("sim").float()(x.float()).dtype == torch.float32 and weight.slots == (0, 1, 2)
    loop([member.float() for member in members], x.float())
    assert type(ensemble.cpu().head.weight) is nn.Parameter and ensemble.head.weight is weight
    assert_same(ensemble(x.float()), loop(members, x.float()), 1e-5)
    assert ensemble.to("sim:0").head.weight is weight and weight.slots == (0, 1, 2)
    assert_same(ensemble.eval()(x.float()), loop([member.eval() for member in members], x.float()), 1e-5)


def test_code_around_the_ensemble():
    members, x = nets(5), torch.randn(6, 4)
    ensemble = Ensemble(members, devices=THREE)
    for model in (ensemble, *members):
        sum(p.square().sum() for p in model.parameters()).backward()
        for value in model.state_dict().values():
            value.mul_(2)
    assert_members_match(ensemble, members)
    average = torch.optim.swa_utils.AveragedModel(
        ensemble, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.5)
    )
    for _ in range(2):
        average.update_parameters(ensemble)
    assert_same(average(x), loop(members, x))


def test_members_use_tensors_from_other_devices_and_packed_sequences():
    offset = torch.randn(4, device="sim:0", requires_grad=True)

    def forward(self, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x + offset.to(x.device) + self.shift, lengths, enforce_sorted=False)
        return self.rnn(packed)[1][0] * (offset[0].cpu() if x.is_cpu else offset[0])

    members = [Model(forward, rnn=nn.GRU(4, 3), shift=torch.randn(4)) for _ in range(4)]
    check(members, torch.randn(5, 2, 4), torch.tensor([3, 5]), devices=TWO, path=None)


def test_a_shared_batch_norm_takes_the_members_updates_in_order():
    members, x = trunk_and_heads(5, nn.BatchNorm1d(64)), torch.randn(6, 64)
    ensemble = Ensemble(members, shared=["1"], devices=TWO)
    assert_same(ensemble(x), loop(members, x))
    assert_same(dict(ensemble.get_submodule("1").state_dict()), dict(members[0][1].state_dict()))


def test_writes_reach_each_members_own_argument():
    members, xs = dealt.models(lambda self, x: self.layer(x.mul_(2))), torch.randn(7, 2, 4)
    ensemble, expected, listed = Ensemble(members, devices=THREE, fuse=False), 2 * xs, list(xs.clone())
    ensemble(each(xs)), ensemble(each(listed))
    assert_same((xs, torch.stack(listed)), (expected, expected))
    ensemble.subset([2, 0])(each(some := torch.ones(2, 4)))
    assert some.eq(2).all()


def test_a_stock_optimizer_warns_of_a_device_whose_members_sat_out():
    ensemble = Ensemble(nets(4), devices=TWO)
    ensemble.subset([0, 1])(torch.randn(6, 4)).sum().backward()
    with pytest.warns(UserWarning, match="took no part in this step"):
        torch.optim.Adam(ensemble.parameters()).step()


def test_bad_input():
    members = nets(3)
    with pytest.raises(ValueError, match="'sim:9' is not on this machine"):
        Ensemble(members, devices=["sim:9"])
    with pytest.raises(ValueError, match="members 0 and 1 have different values"):
        Ensemble(iter(members), shared=["head"], devices=TWO)
    with pytest.raises(ValueError, match="Members 0 and 1 share the parameter"):
        Ensemble(iter([members[0]] * 2), devices=TWO)
    with pytest.raises(ValueError, match="one architecture"):
        Ensemble([mlp(2, 3), mlp(2, 4)], devices=TWO)
    with pytest.raises(ValueError, match="Member 1 has its 'weight' on meta, but member 0 has values"):
        Ensemble([nn.Linear(2, 2), nn.Linear(2, 2, device="meta")], devices=TWO)
    ensemble = Ensemble(members, devices=TWO)
    with pytest.raises(TypeError, match="has devices of its own"):
        abreast.DataParallel(ensemble, TWO)
    with pytest.raises(ValueError, match="Give them to the outermost"):
        Ensemble([ensemble, ensemble])
    assert {x.device.type for member in members for x in member.state_dict().values()} == {"cpu"}


@pytest.mark.filterwarnings("ignore::abreast.SlowPathWarning")
def test_arguments_that_overlap():
    members = dealt.models(lambda self, x, y: self.layer(x.mul_(2) + y), 5)
    series = torch.randn(5, 4, 4)
    expected = torch.stack([member(own[:-1], own[1:]) for member, own in zip(members, series.clone(), strict=True)])
    ensemble = Ensemble(members, devices=TWO)
    assert_same(ensemble(each(series[:, :-1]), each(series[:, 1:])), expected)
    tracked = series.requires_grad_() * 1
    with pytest.warns(UserWarning, match="the other does not show the write"):
        ensemble(each(tracked[:, :-1]), each(tracked[:, 1:]))


def test_a_result_shows_the_gradient_of_another_that_was_computed_from_it():
    members = dealt.models(lambda self, x: (hidden := self.layer(x), hidden.sin().sum()), 5)
    hidden, losses = Ensemble(members, devices=THREE)(torch.randn(2, 4))  # The last member runs by itself.
    assert_same(torch.autograd.grad(losses.sum(), hidden)[0], hidden.cos())
