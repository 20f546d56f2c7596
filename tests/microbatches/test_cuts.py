"""A layer whose weight is cut over several devices has one device's answer, and is whole to the code around it."""

import copy
import io
import pickle
import types

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from programs.parts import Rerun
from torch import nn

import abreast
from abreast import ModelParallel, Plan

import simdevices
from benchmarks.placement_replay import speed_up
from helpers.placement import Net, check, gpt2, peaks, train, twins
from helpers.twins import assert_same, assert_same_state, assert_spread, sim

pytestmark = pytest.mark.usefixtures("float64")
STAGES = {"": 0, "c": 1, "head": 1}
CUTS = {"embed.weight": [0, 1, 1, 6], "a.weight": [1, 0], "conv.weight": [7, 0, 1]}
WAYS = {
    "plain": {"plan": Plan(STAGES, cuts=CUTS)},
    "recomputed": {"plan": Plan(STAGES, cuts=CUTS, recompute=[""])},
    "replicas": {"plan": Plan(STAGES, cuts=CUTS, replica_devices=[[0, 1], [2, 3]], microbatches=2, recompute=["head"])},
}
each_way = pytest.mark.parametrize("options", WAYS.values(), ids=WAYS)


def language(m, ids):
    return m.head(m.c(m.a(m.embed(ids))).tanh())


def net(function=language):
    embed, conv = nn.Embedding(11, 4, padding_idx=-4), nn.Conv1d(3, 5, 2, 2, 1, padding_mode="circular")
    model = Net(function, embed=embed, head=nn.Linear(4, 11), conv=conv)
    model.head.weight = embed.weight
    return model


def tokens():
    return torch.arange(21).view(7, 3) % 11


def one_row_at_a_time(m, ids):
    state = torch.zeros(1, 1, 4, device=ids.device)
    for row in m.b(m.embed(ids))[:, :2].split(1):
        state = F.pad(m.conv(torch.cat([row, state], 1))[:, :1], (0, 1))
    return state


def write_between_uses(m, ids):
    h = m.a(m.embed(ids))
    m.a.weight.data.mul_(2)
    return m.a(h.detach()), h.detach()


LAYERS = {
    "tied": language,
    "convolution": lambda m, ids: m.conv(m.embed(ids)),
    "one row at a time": one_row_at_a_time,
    "the weight alone": lambda m, ids: (language(m, ids), m.embed.weight.square().sum(), m.a.weight * 2),
    "no layer": lambda m, ids: m.c(m.b(m.embed(ids)) @ m.a.weight.T) + m.embed.weight[3],
    "a computed weight": lambda m, ids: F.linear(m.embed(ids), F.normalize(m.embed.weight)),
    "counted ids": lambda m, ids: F.embedding(ids, m.embed.weight, scale_grad_by_freq=True),
    "a moved weight": lambda m, ids: m.a(m.c(h := m.embed(ids)) + m.a.weight.to(h.device).detach()[1:].clamp_(0).sum()),
    "a closure": lambda m, ids: Rerun.apply(m.a, m.c(m.embed(ids)), *m.a.parameters()),
    "on the weight's device": lambda m, ids: m.c(m.embed(ids) + torch.ones(4, device=m.conv.weight.device)),
    "a write between uses": write_between_uses,
    "initialized in the call": lambda m, ids: language(m, ids) if nn.init.constant_(m.a.weight, 0.3).ndim else None,
}


@each_way
@pytest.mark.parametrize("function", LAYERS.values(), ids=LAYERS)
def test_equals_one_device(function, options):
    check(net(function), tokens(), steps=2, **options)


def test_microbatches_that_stand_alone():
    check(net(), tokens(), microbatches=2, statistics="microbatch", **WAYS["plain"])


@pytest.mark.parametrize("bad", [-1, 11])
def test_an_id_that_no_part_has_raises(bad):
    with pytest.raises(IndexError):
        ModelParallel(net(), **WAYS["plain"])(torch.tensor([[bad]]))


@pytest.mark.parametrize("way", ["plain", "replicas"])
@pytest.mark.parametrize("settings", [{}, {"foreach": True}], ids=str)
def test_stock_adam_and_clipping(way, settings):
    def losses(model):
        optimizer, found = torch.optim.Adam(model.parameters(), 0.1, **settings), []
        for _ in range(3):
            optimizer.zero_grad()
            (loss := F.cross_entropy(model(tokens()).mT, tokens())).backward()
            found.append((loss, abreast.gather(nn.utils.clip_grad_norm_(model.parameters(), 0.1))))
            optimizer.step()
        return found

    model, twin = twins(net(), **WAYS[way])
    assert_same(losses(model), losses(twin))
    assert_same_state(model, twin)


def test_a_layer_that_fits_no_device_trains_on_all_at_once():
    plain, ids = nn.Sequential(nn.Embedding(2048, 32), nn.Linear(32, 2048, bias=False)), torch.randint(2048, (4,))
    plain[1].weight = plain[0].weight
    twin, size = copy.deepcopy(plain), plain[0].weight.nbytes
    with peaks(0.95 * size):
        model = ModelParallel(plain, Plan({"": 0}, cuts={"1.weight": sim(8)})).to("sim:1")
        with simdevices.record() as trace:
            model(ids).sum().backward()
        losses = train(model, lambda m: F.cross_entropy(m(ids), ids))
    assert_same(losses, train(twin, lambda m: F.cross_entropy(m(ids), ids)))
    assert_spread(trace, sim(8))
    assert speed_up(trace.events) == pytest.approx(8)


def test_checkpoints_and_copies_hold_it_whole():
    model, twin = twins(net(), **WAYS["plain"])
    torch.save(model.state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert {type(x) for x in state.values()} == {torch.Tensor}
    assert_same(state, twin.state_dict())
    with torch.device("meta"):
        empty = net()
    others = [ModelParallel(each, **WAYS["plain"]) for each in (net(), empty)]
    for other in others:
        other.load_state_dict(state)
    for other in (*others, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        with simdevices.record() as trace:
            assert_same(other(tokens()), twin(tokens()))
        assert trace.flops["sim:6"]
        assert other.module.head.weight is other.module.embed.weight


@pytest.mark.parametrize("assign", [False, True])
def test_it_is_cut_as_it_is_loaded_from_meta(assign):
    with torch.device("meta"):
        empty = net()
    model, twin = ModelParallel(empty, **WAYS["plain"]), net()
    for name, value in copy.deepcopy(twin.state_dict()).items():
        model.load_state_dict({name: value}, strict=False, assign=assign and "head" not in name)
    averages = [[p.detach().clone() for p in each.parameters()] for each in (model, twin)]
    for each, average in zip((model, twin), averages, strict=True):
        train(each, lambda m: m(tokens()).square().mean(), optimizer=torch.optim.Adagrad)
        torch._foreach_lerp_(average, [p.detach() for p in each.parameters()], 0.5)
    assert_same(abreast.gather(averages[0]), averages[1])
    assert_same_state(model, twin)


def test_a_hook_from_before_the_cut_stays_in_force():
    plain, seen = net(), []
    handle = plain.a.weight.register_hook(lambda grad: seen.append(abreast.gather(grad)))
    model = ModelParallel(plain.requires_grad_(False), **WAYS["plain"]).requires_grad_()
    for plan in (Plan(STAGES, cuts={"a.weight": [2, 3]}), Plan(STAGES), WAYS["plain"]["plan"]):
        model.zero_grad()
        model(tokens()).sum().backward()
        assert_same(seen, [abreast.gather(plain.a.weight.grad)])
        model.plan, seen[:] = plan, []
    handle.remove()
    model(tokens()).sum().backward()
    assert not seen


def test_a_hook_that_cannot_work_on_parts_is_not_dropped_silently():
    (plain := net()).a.weight.register_hook(lambda grad: grad * 2)
    with pytest.raises(RuntimeError, match="a hook cannot change its gradient"):
        ModelParallel(plain, **WAYS["plain"])(tokens()).sum().backward()
    (plain := net()).a.weight.register_post_accumulate_grad_hook(lambda weight: None)
    with pytest.raises(RuntimeError, match=r"cuts 'a\.weight'.*register_post_accumulate_grad_hook"):
        ModelParallel(plain, **WAYS["plain"])
    model = ModelParallel(net(), **WAYS["plain"])
    model.a.weight.register_hook(lambda grad: None)
    with pytest.warns(UserWarning, match="that hook is gone"):
        model.cpu()


def test_a_cut_vocabulary_is_resized():
    model, twin = twins(gpt2(1, 8, 11), Plan({"": 0}, cuts={"lm_head.weight": [0, 6]}))
    for each in (model, twin):
        each.resize_token_embeddings(14, mean_resizing=False).weight.data[11:] = 0.5
        with simdevices.record() as trace:
            each(tokens() + 3, labels=tokens()).loss.backward()
        assert bool(trace.flops["sim:6"]) == (each is model)
    assert_same_state(model, twin, 1e-6)  # The loss is in float32.


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model, "plan", Plan(STAGES)),
        lambda model: setattr(model, "plan", Plan(STAGES, cuts={"head.weight": [2, 3], "c.weight": [0, 2]})),
        lambda model: setattr(model, "plan", None),
        lambda model: model.cpu(),
        lambda model: model.cpu().to("sim"),
        lambda model: model.float().double(),
    ],
    ids=["whole", "another cut", "planned again", "to the host", "there and back", "dtype"],
)
def test_an_optimizer_follows_a_change(change):
    plain = net().float().double()
    model, twin = twins(plain, **WAYS["plain"])
    for each in (model, twin):
        optimizer = torch.optim.Adam(each.parameters(), 0.1)
        for step in range(3):
            each(tokens()).square().mean().backward()
            if step == 1 and each is model:
                change(model)
            optimizer.step()
    assert_same_state(model, twin, 1e-5)  # One change rounds to float32.


def test_save_pretrained_and_safetensors_hold_it_whole(tmp_path):
    def save_pretrained(self, path):
        safetensors.torch.save_model(self, path)

    plain = net()
    plain.save_pretrained = types.MethodType(save_pretrained, plain)
    expected, model = copy.deepcopy(plain.state_dict()), ModelParallel(plain, **WAYS["plain"])
    model.save_pretrained(tmp_path / "model")
    safetensors.torch.load_model(other := net(), tmp_path / "model")
    assert_same(other.state_dict(), expected)
    assert_same(
        safetensors.torch.load(safetensors.torch.save(abreast.gather(model.state_dict(), "cpu"))), dict(expected)
    )
    with simdevices.record() as trace:
        model(tokens())
    assert trace.flops["sim:6"]


def test_a_cut_over_the_stages_of_a_pipeline_is_reported():
    model = ModelParallel(net(), microbatches=2, **WAYS["plain"])
    with abreast.explain() as report:
        model(tokens())
    assert {each.operator for each in report.fallbacks if "parts on other stages" in each.how} == {
        "embedding",
        "linear",
    }


def test_only_a_parameter_can_be_cut():
    with pytest.raises(ValueError, match="cuts 'head', but only a parameter with an axis can be cut"):
        ModelParallel(net(), Plan(STAGES, cuts={"head": [0, 1]}))


def test_the_planner_cuts_a_tied_layer_that_fits_no_device():
    plain, ids = (
        nn.Sequential(nn.Embedding(2048, 32), nn.Linear(32, 32), nn.Linear(32, 2048)),
        torch.randint(2048, (4,)),
    )
    plain[2].weight = plain[0].weight
    twin = copy.deepcopy(plain)
    with peaks(3 * plain[0].weight.nbytes):  # With its gradient and Adam's state, the weight alone needs 4 times that.
        model = ModelParallel(plain, devices=sim(4))
        losses = train(model, lambda m: F.cross_entropy(m(ids), ids))
    assert list(model.plan.cuts) == ["0.weight"]
    assert_same(losses, train(twin, lambda m: F.cross_entropy(m(ids), ids)))
