"""ModelParallel as a module: planning at the first call, loading, saving, copying and other people's tools."""

import copy
import io
import pickle
from functools import partial

import peft
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn

import abreast

import simdevices
from helpers.placement import APART, Net, gpt2, mlp, peaks, train
from helpers.twins import assert_same, assert_same_state, probe, sim

pytestmark = pytest.mark.usefixtures("float64")
HALVES = {"0": 0, "1": 0, "2": 1, "3": 1}


def devices_of(model):
    return [str(parameter.device) for parameter in model.parameters()]


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.Adagrad, partial(torch.optim.Adam, fused=True)])
@pytest.mark.parametrize("resumed", [False, True])
def test_an_optimizer_built_before_the_first_call_works(optimizer, resumed):
    plain, x = mlp(), torch.randn(8, 16)
    twin = copy.deepcopy(plain)
    model = abreast.ModelParallel(plain, devices=sim(4))
    for each, first in ((model, plain), (twin, twin)):
        stepper = optimizer(each.parameters())
        for caller in [first] * resumed + [each] * 2:
            stepper.zero_grad()
            caller(x).square().mean().backward()
            nn.utils.clip_grad_norm_(each.parameters(), 0.01)
            stepper.step()
    assert sorted(set(devices_of(model))) == sim(4)
    assert_same_state(model, twin)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_validation_call_first_still_plans_for_training(mode):
    plain, x = nn.Sequential(mlp(), nn.Dropout(), mlp()), torch.randn(64, 16)
    expected = abreast.plan(plain, x, devices=sim(2))
    model = abreast.ModelParallel(plain, devices=sim(2)).eval()
    assert model.plan is None
    with mode():
        model(x.clone())
    assert model.plan.peak_bytes == expected.peak_bytes
    assert not any(module.training for module in model.modules())
    first, second = train(model.train(), lambda m: m(x).square().mean())
    assert first != second


def test_methods_and_children_run_spread():
    plain = Net(lambda m, x: m.c(m.b(m.a(x))))
    plain.twice = lambda x: plain(plain(x))
    model, x = abreast.ModelParallel(plain, APART), torch.randn(5, 4)
    with simdevices.record() as trace:
        assert model.c(x).device == x.device
    assert list(trace.flops) == ["sim:2"]


def test_a_plan_made_for_generation_gives_way_to_training():
    model, ids = abreast.ModelParallel(gpt2(2), devices=sim(2)), torch.randint(2, 64, (2, 4))
    model.generate(ids, max_new_tokens=2, pad_token_id=0)
    assert str(model.plan).startswith("Plan for running GPT2LMHeadModel.generate([2, 4])")
    model(ids, labels=ids).loss.backward()
    assert str(model.plan).startswith("Plan for training GPT2LMHeadModel([2, 4]")


def test_a_model_may_call_its_own_wrapper():
    plain, x = Net(lambda m, x: m.c(model.b(m.a(x)))), torch.randn(5, 4)
    expected, model = plain.c(plain.b(plain.a(x))), abreast.ModelParallel(plain, devices=sim(3))
    assert_same(model(x), expected)


def test_shapes_may_change_between_steps():
    plain = mlp()
    twin, model = copy.deepcopy(plain), abreast.ModelParallel(plain, devices=sim(2))
    for shape in ([8, 16], [3, 16], [20, 2, 16], [0, 16]):
        x = torch.randn(shape)
        assert_same(model(x), twin(x))


def test_running_out_of_memory_says_what_the_plan_was_for_and_how_to_plan_again():
    def blocks():
        return nn.Sequential(*(mlp(4) for _ in range(8)))

    model = abreast.ModelParallel(blocks(), devices=sim(2), memory=2_000_000)
    model(torch.randn(8, 16))
    large = torch.randn(1000, 16)
    with peaks(2_000_000):
        with pytest.raises(torch.OutOfMemoryError, match=r"(?s)Sequential\(\[8, 16\]\).*\[1000, 16\].*plan = None"):
            model(large)
        model.plan = abreast.plan(model, large, devices=sim(2), memory=2_000_000, recompute=True)
        train(model, lambda m: m(large).sum())


def test_a_batch_that_may_fail_in_backward_warns():
    model = abreast.ModelParallel(mlp(), devices=sim(2), memory="100 kB")
    model(torch.randn(64, 16))
    with pytest.warns(RuntimeWarning, match=r"may need about .* on sim:0, whose budget is 100 kB"):
        model(torch.randn(640, 16))


def test_planning_again_moves_the_model_and_the_optimizer_follows():
    plain, x = mlp(), torch.randn(8, 16)
    twin, model = copy.deepcopy(plain), abreast.ModelParallel(plain, HALVES, devices=sim(4))
    for each in (model, twin):
        optimizer = torch.optim.Adam(each.parameters())
        for plan in ({"": 3, "2": "cpu"}, None, None):
            each(x).sum().backward()
            if each is model:
                model.plan = plan
            optimizer.step()
    assert_same_state(model, twin)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("prefix", ["", "module."])
def test_weights_load_into_a_meta_model_without_passing_through_a_device(assign, prefix):
    twin, x = nn.Sequential(*mlp(3), nn.BatchNorm1d(16)), torch.randn(8, 16)
    with torch.device("meta"):
        empty = nn.Sequential(*mlp(3), nn.BatchNorm1d(16))
    model = abreast.ModelParallel(empty, abreast.plan(empty, x, devices=sim(3)))
    with pytest.raises(RuntimeError, match=r"such as \['0.0.weight'.*still on 'meta'"):
        model(x)
    before, state = list(model.parameters()), {prefix + key: value.clone() for key, value in twin.state_dict().items()}
    with simdevices.record() as trace:
        model.load_state_dict(state, assign=assign)
    assert sorted(trace.copies) == [("cpu", device) for device in sim(3)]
    assert assign or all(a is b for a, b in zip(before, model.parameters(), strict=True))
    assert_same(model(x), twin(x))


def test_a_meta_model_keeps_its_ties_and_may_be_loaded_before_it_has_a_plan():
    twin, ids = gpt2(2), torch.randint(64, (2, 8))
    with torch.device("meta"):
        model = abreast.ModelParallel(gpt2(2), devices=sim(2))
    nn.ModuleDict({"outer": model}).load_state_dict({f"outer.{key}": x for key, x in twin.state_dict().items()})
    assert_same(model(ids).logits, twin(ids).logits)
    assert model.module.lm_head.weight is model.module.transformer.wte.weight


def test_to_empty_allocates_on_each_device():
    model = abreast.ModelParallel(mlp().to("meta"), HALVES).to_empty(device="sim")
    assert devices_of(model) == ["sim:0"] * 4 + ["sim:1"] * 4


def test_a_checkpoint_moves_to_other_devices(tmp_path):
    model, x = abreast.ModelParallel(mlp(), HALVES), torch.randn(8, 16)
    torch.save(model.state_dict(), tmp_path / "a.pt")
    safetensors.torch.save_file(model.state_dict(), tmp_path / "a.safetensors")
    for state in (
        torch.load(tmp_path / "a.pt", weights_only=True),
        safetensors.torch.load_file(tmp_path / "a.safetensors"),
    ):
        for other in (mlp(), abreast.ModelParallel(mlp(), {"": 5, "0": "cpu"})):
            other.load_state_dict(state)
            assert_same(other(x), model(x))


def through_a_file(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), through_a_file])
def test_copies_are_independent_and_keep_the_plan(clone):
    model, x = abreast.ModelParallel(mlp(), devices=sim(2), microbatches=2), torch.randn(8, 16)
    expected, other = model(x), clone(model)
    nn.init.zeros_(next(model.parameters()))
    assert_same(other(x), expected)
    assert (other.plan, devices_of(other), other.microbatches) == (model.plan, devices_of(model), 2)


def test_a_shallow_copy_makes_its_own_plan():
    model = abreast.ModelParallel(mlp(), devices=sim(2))
    other = copy.copy(model)
    other(torch.randn(8, 16))
    assert model.plan is None and other.plan is not None


def test_a_habitual_move_leaves_it_spread_and_a_real_one_is_undone():
    model, x = abreast.ModelParallel(mlp(), HALVES), torch.randn(8, 16)
    spread, expected = devices_of(model), model(x)
    assert devices_of(model.to("sim:0").float().double()) == spread
    assert set(devices_of(model.cpu())) == {"cpu"}
    assert_same(model(x), expected, 1e-6)
    assert devices_of(model.to("sim")) == spread


def test_a_layer_added_later_joins_its_parent():
    model = abreast.ModelParallel(mlp(), HALVES)
    model.module[3].append(nn.Linear(16, 2))
    assert model(torch.randn(8, 16)).shape == (8, 2)
    assert devices_of(model)[-1] == "sim:1"


@pytest.mark.parametrize("microbatches", [1, 2])
def test_inside_distributed_data_parallel(microbatches):
    plain, x = mlp(), torch.randn(8, 16)
    twin = copy.deepcopy(plain)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        inner = abreast.ModelParallel(plain, devices=["cpu", "cpu"], microbatches=microbatches)
        losses = train(nn.parallel.DistributedDataParallel(inner), lambda m: probe(m(x)), steps=3)
        with pytest.raises(RuntimeError, match="stop averaging their gradients"):
            nn.parallel.DistributedDataParallel(abreast.ModelParallel(mlp(), devices=sim(2)))(x)
    finally:
        dist.destroy_process_group()
    assert_same(losses, train(twin, lambda m: probe(m(x)), steps=3))


def test_lora_trains_generates_and_saves(tmp_path):
    config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
    plain, ids = peft.get_peft_model(base := gpt2(), config), torch.randint(2, 64, (4, 8))
    twin, model = copy.deepcopy(plain), abreast.ModelParallel(plain, devices=sim(4))
    assert_same(*(train(each, lambda m: m(input_ids=ids, labels=ids).loss) for each in (model, twin)), 1e-6)
    assert sorted(set(devices_of(base))) == sim(4)
    options = {"input_ids": ids, "max_new_tokens": 4, "pad_token_id": 0}
    assert_same(model.generate(**options), twin.generate(**options))
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    saved = safetensors.torch.load_file(tmp_path / "adapter_model.safetensors")
    assert_same(saved, peft.get_peft_model_state_dict(twin, save_embedding_layers=False), 1e-6)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"plan": {"a": 0, "b": 1, "cc": 2}}, ValueError, "names 'cc', which Net does not have. Did you mean 'c'"),
        ({"plan": {"a": 0, "b": 1}}, ValueError, "no device to 'c.weight', 'c.bias' of Net"),
        ({"plan": abreast.Plan(APART, recompute=["d"])}, ValueError, "names 'd'"),
        ({"plan": {"": 0, "c": "cuda:1"}}, ValueError, "puts 'c' where it cannot run.*not on this machine"),
        ({"plan": APART, "devices": [0, 1]}, ValueError, r"uses \['sim:2'\]"),
        ({"plan": [0, 1]}, TypeError, "A plan maps names to devices"),
        ({"devices": ["cuda:0"]}, ValueError, "not on this machine"),
        ({"memory": "lots"}, ValueError, "'lots' is not a memory size"),
        ({"microbatches": 0}, ValueError, "microbatches is a whole number"),
        ({"statistics": "local"}, ValueError, "'batch' or 'microbatch'"),
        ({"headroom": 10}, ValueError, "such as 0.1"),
        ({"recompute": ["a"]}, TypeError, r"Plan\(placement, recompute="),
        ({"optimizer": torch.optim.SGD([torch.ones(1)])}, TypeError, "but got a SGD"),
    ],
)
def test_bad_options_are_refused_before_the_model_moves(options, error, message):
    plain = Net(None)
    with pytest.raises(error, match=message):
        abreast.ModelParallel(plain, **options)
    assert set(devices_of(plain)) == {"cpu"}


def test_a_cut_through_scripted_code_is_refused():
    with pytest.raises(ValueError, match="cuts through '0', which is scripted"):
        abreast.ModelParallel(nn.Sequential(torch.jit.script(mlp())), {"": 0, "0.1": 1})
