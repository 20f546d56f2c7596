"""The Ensemble as a module: training, single members, checkpoints and attributes."""

import copy
import io
import pickle
import threading

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional as F

import abreast
from abreast import Ensemble, each

from helpers.members import Model, Net, assert_members_match, check, loop, mlp, nets, path_of, watched
from helpers.twins import assert_same

pytestmark = pytest.mark.usefixtures("float64")


class Dynamics(nn.Module):
    """A parent that owns its members and their optimizer. `fused` is the only edit."""

    def __init__(self, fused):
        super().__init__()
        self.fused, self.models = fused, nn.ModuleList(mlp(4, 8, 8, 1) for _ in range(32))
        if fused:
            self.models = Ensemble(self.models)
        self.to("sim:0")
        self.optimizer = torch.optim.Adam(self.parameters(), lr=0.01)

    def update_parameters(self, xs, ys):
        predicted = self.models(each(xs)) if self.fused else loop(self.models, each(xs))
        loss = F.mse_loss(predicted, ys)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def save(self):
        torch.save({"model": self.state_dict(), "optimizer": self.optimizer.state_dict()}, file := io.BytesIO())
        return file.getvalue()

    def load(self, data):
        checkpoint = torch.load(io.BytesIO(data), weights_only=True)
        self.load_state_dict(checkpoint["model"])
        self.optimizer.load_state_dict(checkpoint["optimizer"])


def test_a_bootstrap_ensemble_trains_as_the_loop_does_and_resumes_exactly():
    batches = [(torch.randn(32, 5, 4, device="sim:0"), torch.randn(32, 5, 1, device="sim:0")) for _ in range(5)]
    torch.manual_seed(1)
    twin = Dynamics(fused=False)
    torch.manual_seed(1)
    model = Dynamics(fused=True)
    for batch in batches[:3]:
        loss, report, _ = watched(model.update_parameters, *batch)
        assert_same(loss, twin.update_parameters(*batch))
        assert path_of(report) == "rules"
        assert_members_match(model.models, twin.models)
    resumed, converted = Dynamics(fused=True), Dynamics(fused=True)
    resumed.load(model.save())
    for batch in batches[3:]:
        assert torch.equal(resumed.update_parameters(*batch), model.update_parameters(*batch))
    assert_same(resumed.state_dict(), model.state_dict(), 0)
    converted.load_state_dict(twin.state_dict())
    assert_same(converted.models.member(7).state_dict(), twin.models[7].state_dict(), 0)


@pytest.mark.parametrize("count", [1, 2, 500])
def test_any_number_of_members(count):
    check([mlp(2, 2, 1) for _ in range(count)], torch.randn(3, 2), calls=1)


def test_it_has_the_members_names_and_contiguous_stacks():
    members = nets()
    ensemble = Ensemble(members)
    assert [name for name, _ in ensemble.named_modules()] == [name for name, _ in members[0].named_modules()]
    assert list(ensemble.state_dict()) == list(members[0].state_dict())
    assert len(ensemble) == 3 and "members: 3" in repr(ensemble)
    assert all(x.is_contiguous() and len(x) == 3 for x in ensemble.state_dict().values())


@pytest.mark.parametrize("fuse", [True, False])
def test_any_method_or_child_with_nested_arguments_and_results(fuse):
    members, x, scales = nets(), torch.randn(5, 4), torch.randn(3)
    ensemble = Ensemble(members, fuse=fuse)
    for batch in ({"x": x, "scale": each(scales)}, each({"x": x.expand(3, 5, 4), "scale": scales})):
        result = ensemble.predict(batch)
        assert_same(result["logits"], loop(members, x))
        assert_same(result["rest"][0], scales[:, None] * ensemble.head.bias)
        assert result["rest"][1:] == ("text", None)
    assert_same(ensemble.encoder[0](each([x, x + 1, x]))[1], members[1].encoder[0](x + 1))


def test_a_member_is_an_independent_module_of_the_users_class():
    members, x = nets(), torch.randn(5, 4)
    ensemble = check(members, x)
    member = ensemble.member(-2)
    assert type(member) is Net and type(member.head.weight) is nn.Parameter
    assert_same(member.state_dict(), members[1].state_dict())
    assert member.head.weight.untyped_storage().nbytes() == member.head.weight.nbytes
    nn.init.zeros_(member.head.weight)
    member.encoder.register_forward_hook(lambda *_: pytest.fail("the copy's hook fired in the ensemble"))
    assert_same(ensemble(x), loop(members, x))


def test_load_member_writes_one_member_or_nothing():
    members, x = nets(), torch.randn(5, 4)
    ensemble = Ensemble(members)
    members[0], members[2] = Net(), Net()
    ensemble.load_member(0, members[0])
    ensemble.load_member(2, members[2].state_dict())
    with pytest.raises(RuntimeError, match="size mismatch"):
        ensemble.load_member(1, Net(width=7))
    assert_same(ensemble(x), loop(members, x))


def saved_and_loaded(ensemble):
    torch.save(ensemble.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    "convert",
    [
        saved_and_loaded,
        lambda ensemble: safetensors.torch.load(safetensors.torch.save(ensemble.state_dict())),
        lambda ensemble: {f"module.{key}": value for key, value in ensemble.state_dict().items()},
        lambda ensemble: nn.ModuleList(map(ensemble.member, range(3))).state_dict(),
    ],
)
@pytest.mark.parametrize("make", [Net, lambda: nn.Sequential(mlp(4, 4, 4), nn.Linear(4, 2), mlp(2, 2))])
def test_checkpoints(make, convert):
    source, target = (Ensemble(make() for _ in range(3)) for _ in range(2))
    source(torch.randn(5, 4))
    target.load_state_dict(convert(source))
    assert_same(target.state_dict(), source.state_dict(), 0)


def test_a_checkpoint_of_another_number_of_members_is_refused():
    with pytest.raises(RuntimeError, match="holds 4 members, but this ensemble has 3"):
        Ensemble(nets()).load_state_dict(nn.ModuleList(nets(4)).state_dict())


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda ensemble: pickle.loads(pickle.dumps(ensemble))])
def test_copies_are_independent(clone):
    members, x = nets(), torch.randn(5, 4)
    for index, member in enumerate(members):
        member.features, member.name = torch.randn(2), f"member {index}"
    ensemble = Ensemble(members)
    twin = clone(ensemble)
    ensemble.apply(lambda module: [nn.init.zeros_(p) for p in module.parameters()])
    assert_same(twin(x), loop(members, x))
    assert twin.member(2).name == "member 2" and torch.equal(twin.features[1], members[1].features)


def test_a_target_network_follows_by_polyak_averaging():
    online = Ensemble(mlp(4, 3, 1) for _ in range(3))
    target = copy.deepcopy(online).requires_grad_(False)
    online.apply(lambda module: [nn.init.normal_(p) for p in module.parameters(recurse=False)])
    twins = [target.member(i) for i in range(3)]
    for mine, theirs in [(target, online), *((twin, online.member(i)) for i, twin in enumerate(twins))]:
        for old, new in zip(mine.parameters(), theirs.parameters(), strict=True):
            old.data.lerp_(new.data, 0.1)
    result = target(x := torch.randn(5, 4))
    assert_same(result, loop(twins, x))
    assert not result.requires_grad


def test_apply_sees_each_members_own_shapes_and_draws_as_the_loop_does():
    def initialise(module):
        if isinstance(module, nn.Linear):
            nn.init.orthogonal_(module.weight)
            module.bias.data = torch.randn(module.out_features)
            module.weight = nn.Parameter(module.weight * 2)
            module.register_forward_hook(lambda module, args, y: y + 1)
            module.bias.requires_grad = False

    members, x = nets(), torch.randn(5, 4)
    ensemble = Ensemble(members)
    parameters = list(ensemble.parameters())
    torch.manual_seed(1)
    assert ensemble.apply(initialise) is ensemble
    torch.manual_seed(1)
    nn.ModuleList(members).apply(initialise)
    assert_same(ensemble(x), loop(members, x))
    assert all(new is old for new, old in zip(ensemble.parameters(), parameters, strict=True))
    assert not ensemble.head.bias.requires_grad
    shapes = []
    ensemble.head.apply(lambda module: shapes.append(module.weight.shape))
    assert shapes == [(2, 6)] * 3


def test_reset_parameters_draws_afresh_for_each_member():
    ensemble = Ensemble(nn.Linear(100, 50) for _ in range(3))
    before = ensemble.weight.detach().clone()
    ensemble.reset_parameters()
    assert (ensemble.weight != before).all() and (ensemble.weight[0] != ensemble.weight[1]).all()
    assert 0.09 < ensemble.weight.abs().max() <= 0.1


def test_attributes_read_and_write_through():
    members, x = nets(), torch.randn(5, 4)
    ensemble = Ensemble(members)
    ensemble.temperature = 4.0
    assert ensemble.member(1).temperature == ensemble.temperature == 4.0
    assert_same(ensemble(x), loop(members, x) / 2)
    ensemble.temperature = each(torch.tensor([1.0, 2.0, 4.0]))
    result, report, _ = watched(ensemble, x)
    assert_same(result, loop(members, x) * torch.tensor([2, 1, 0.5]).view(3, 1, 1))
    assert path_of(report) == "rules" and ensemble.temperature.shape == (3,)
    with pytest.raises(ValueError, match=r"leading axis of 3.*\[2\]"):
        ensemble.head.bias = nn.Parameter(torch.zeros(2))
    with pytest.raises(RuntimeError, match="each member needs its own"):
        ensemble.head = nn.Linear(6, 2)


def test_a_name_that_the_ensemble_hides_warns():
    with pytest.warns(UserWarning, match="its own subset"):
        Ensemble([Model(None, subset="train")])


@pytest.mark.parametrize("fuse", [True, False])
def test_modes_and_conversions(fuse):
    members, x = nets(), torch.randn(5, 4)
    ensemble = Ensemble(members, fuse=fuse)
    for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
        with mode():
            assert ensemble(x).requires_grad == loop(members, x).requires_grad == (mode is torch.enable_grad)
    assert_members_match(ensemble, members)
    ensemble.eval().to("sim:1", torch.float32)
    assert_same(ensemble(x.to("sim:1", torch.float32)), loop([m.eval() for m in members], x).float(), 1e-5)


def test_hooks_on_a_layer_fire_once_and_can_keep_its_output():
    members, x, kept = nets(), torch.randn(5, 4), []
    ensemble = Ensemble(members)
    handle = ensemble.encoder.register_forward_hook(lambda module, args, y: kept.append(y))
    ensemble(x)
    handle.remove()
    ensemble(x)
    assert [y.shape for y in kept] == [(5, 6)]
    assert_same(abreast.gather(kept[0].square().mean()), loop([m.encoder for m in members], x).square().mean((1, 2)))
    with pytest.raises(RuntimeError, match=r"abreast\.gather"):
        kept[0].sum().item()


def test_threads_take_turns():
    members, x, results = [mlp(4, 4, 1) for _ in range(3)], torch.randn(5, 4), []
    ensemble = Ensemble(members)
    threads = [threading.Thread(target=lambda: results.extend(ensemble(x) for _ in range(50))) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_same(results, [loop(members, x)] * 200)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo's own, at any graph break.
def test_compile_gives_the_same_answer():
    members, x = nets(), torch.randn(5, 4)
    ensemble = Ensemble(members)
    step = torch.compile(lambda x: ensemble(each(x.expand(3, 5, 4) * 2)).sin(), backend="aot_eager")
    for actual, expected in [
        (torch.compile(ensemble, backend="aot_eager")(x), loop(members, x)),
        (step(x), loop(members, x * 2).sin()),
    ]:
        assert_same(actual, expected)
        (actual.square().sum() + expected.square().sum()).backward()
    assert_members_match(ensemble, members)


def test_compiled_members():
    ensemble = check([torch.compile(mlp(4, 3, 1), backend="eager") for _ in range(3)], x := torch.randn(5, 4))
    assert_same(ensemble.member(1)(x), ensemble(x)[1])


def test_split_tensors_are_gathered_and_data_parallel_may_hold_an_ensemble():
    members, xs = nets(), torch.randn(3, 6, 4)
    ensemble = Ensemble(members)
    assert_same(ensemble(each(abreast.split(xs, ["cpu", "cpu"]))), loop(members, each(xs)))
    assert_same(ensemble(abreast.split(xs[0], ["cpu", "cpu"])), loop(members, xs[0]))
    parent = abreast.DataParallel(Model(lambda self, x: self.inner(x * 2).mean(0), inner=ensemble), ["sim:0", "sim:1"])
    assert_same(parent(xs[0]), loop(members, xs[0] * 2).mean(0))
