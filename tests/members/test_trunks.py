"""Members that share a trunk, against the loop over members that hold the very same one."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import abreast
from abreast import DataParallel, Ensemble, ModelParallel, each
from abreast._members import registry

from helpers.members import Model, loop, path_of, watched
from helpers.steps import Twins
from helpers.twins import assert_same, probe, sim

pytestmark = pytest.mark.usefixtures("float64")
N = 3


def through(self, x):
    return self.head(self.trunk(x))


def heads(trunk, forward=through, count=N):
    return [Model(forward, trunk=trunk, head=nn.Linear(6, 2)) for _ in range(count)]


def plain_trunk():
    return nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.Tanh())


def normed_trunk(**options):
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6, **options), nn.Tanh())


def state_of(model):
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    grads = {f"{name}.grad": x.grad for name, x in model.named_parameters() if x.requires_grad}
    return tensors | grads


def assert_matches(model, members, shared="trunk."):
    states = list(map(state_of, members))

    def expected(name):
        own = [state[name] for state in states]
        if name.startswith(shared) or all(x is None for x in own):
            return own[0]
        return torch.stack([torch.zeros_like(next(y for y in own if y is not None)) if x is None else x for x in own])

    assert_same(state_of(model), {name: expected(name) for name in states[0]})


def check(members, *args, path="rules", wrap=lambda ensemble: ensemble, chosen=None, **options):
    model = wrap(Ensemble(members, **{"shared": ["trunk"], **options}))
    for _ in range(2):
        actual, report, _ = watched(model if chosen is None else model.subset(chosen), *args)
        expected = loop([members[i] for i in chosen or range(len(members))], *args)
        assert_same(actual, expected)
        assert path is None or path_of(report) == path, report
        probe(actual).backward()
        probe(expected).backward()
        assert_matches(model, members)
    return model, report


TRUNKS = {
    "trained": plain_trunk,
    "frozen": lambda: plain_trunk().requires_grad_(False),
    "batch norm": normed_trunk,
    "cumulative": lambda: normed_trunk(momentum=None),
    "evaluating": lambda: normed_trunk().eval(),
    "twice": lambda: Model(lambda self, x: self.inner(x) + self.inner(x * 2 + 1), inner=normed_trunk()),
    "recurrent": lambda: Model(lambda self, x: self.lstm(x)[0], lstm=nn.LSTM(4, 6)),
}


@pytest.mark.parametrize("way", ["same input", "own inputs", "loop", "subset"])
@pytest.mark.parametrize("name", TRUNKS)
def test_a_trunk_is_the_one_module_that_all_members_hold(name, way):
    x = each(torch.randn(N, 5, 4)) if way == "own inputs" else torch.randn(5, 4)
    check(heads(TRUNKS[name]()), x, fuse=way != "loop", chosen=[2, 0] if way == "subset" else None)


@pytest.mark.parametrize("name", ["trained", "frozen", "batch norm"])
def test_it_is_stored_once_and_computed_once(name):
    ensemble, report = check(heads(TRUNKS[name]()), torch.randn(5, 4))
    assert report.flops["cpu"] == 2 * 5 * (4 * 6 + N * 6 * 2)
    state = ensemble.state_dict()
    assert (state["trunk.0.weight"].shape, state["head.weight"].shape) == ((6, 4), (N, 2, 6))
    trunk = [*ensemble.trunk.parameters(), *ensemble.trunk.buffers()]
    assert len(registry.outside_ensembles([*trunk, *ensemble.head.parameters()])) == len(trunk)
    assert not set(map(id, trunk)) & set(map(id, registry.stacked_parameters()))


def test_one_norm_with_a_shared_input_and_then_with_the_members_own():
    def forward(self, x):
        return self.trunk(torch.cat([self.head(self.trunk(x))] * 2, 1))

    check(heads(normed_trunk(), forward), torch.randn(5, 4))


def test_each_member_has_its_own_dropout_in_the_trunk():
    members = [Model(lambda self, x: self.trunk(x), trunk=nn.Sequential(nn.PReLU(), nn.Dropout()))] * N
    y = Ensemble(members, shared=["trunk"])(torch.ones(2000))
    assert (y[0] != y[1]).double().mean().item() == pytest.approx(0.5, abs=0.05)


class Counting(nn.Linear):
    def __init__(self, count):
        super().__init__(4, 6)
        self.count = count
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.count(self)
        return super().forward(x) * self.calls.clone()


def hastily(self, x):
    usual, self.a[1].momentum = self.a[1].momentum, 0.5
    y, self.a[1].momentum = self.a(x), usual
    return y


IN_TURN = {
    "another momentum": lambda: Model(hastily, a=normed_trunk()),
    "a write": lambda: Counting(lambda self: self.calls.add_(1)),
    "an assignment": lambda: Counting(lambda self: setattr(self, "calls", self.calls + 1)),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 6)),
    "reading statistics": lambda: Model(lambda self, x: self.a(x) + self.a[1].running_mean, a=normed_trunk()),
    "a checkpoint": lambda: Model(lambda self, x: checkpoint(self.a, x, use_reentrant=False), a=normed_trunk()),
}


@pytest.mark.parametrize("name", IN_TURN)
def test_members_take_turns_at_a_trunk_whose_state_the_next_would_see(name):
    check(heads(IN_TURN[name]()), torch.randn(5, 4), path="call loop")


def test_a_checkpoint_around_a_trunk():
    def forward(self, x):
        return checkpoint(lambda x: through(self, x).tanh(), x, use_reentrant=False)

    check(heads(plain_trunk(), forward), torch.randn(5, 4))


def test_an_attribute_that_the_trunk_changes_warns():
    trunk = Counting(lambda self: setattr(self, "steps", self.steps + 1))
    trunk.steps = 0
    with pytest.warns(UserWarning, match="changes its attribute 'steps'.*buffer"):
        Ensemble(heads(trunk), shared=["trunk"])(torch.randn(5, 4))


def test_names_of_parameters_ties_and_equal_copies():
    first = Model(lambda self, x: self.b(self.a(x)), a=nn.Linear(4, 4), b=nn.Linear(4, 4))
    first.b.weight = first.a.weight
    ensemble = Ensemble([copy.deepcopy(first) for _ in range(N)], shared=["b.weight"])
    shapes = {name: x.shape for name, x in ensemble.state_dict().items()}
    assert shapes == {"a.weight": (4, 4), "a.bias": (N, 4), "b.weight": (4, 4), "b.bias": (N, 4)}
    ensemble(x := torch.randn(5, 4)).sum().backward()
    first(x).sum().backward()
    assert_same(ensemble.a.weight.grad, N * first.a.weight.grad)


def test_frozen_takes_the_trunks_buffers_and_leaves_a_members_own():
    members = heads(normed_trunk().requires_grad_(False))
    for member in members:
        member.seen = nn.BatchNorm1d(2, affine=False)
    state = Ensemble(map(copy.deepcopy, members), shared="frozen").state_dict()
    assert (state["trunk.1.running_mean"].shape, state["seen.running_mean"].shape) == ((6,), (N, 2))


@pytest.mark.parametrize(
    ("shared", "error", "message"),
    [
        (["trunc"], ValueError, r"no module, parameter or buffer 'trunc'.*\['trunk'"),
        ("trunk", TypeError, r"Write shared=\['trunk'\]"),
        ([nn.Linear(1, 1)], TypeError, "list of names"),
        (True, TypeError, "list of names"),
        ("frozen", ValueError, "no frozen parameter"),
        (["trunk", "head"], ValueError, "'head.weight', but members 0 and 1 have different values"),
        (["trunk.0"], ValueError, r"share the parameter 'trunk.1.weight'.*shared=\['trunk'\]"),
    ],
)
def test_bad_input_changes_nothing(shared, error, message):
    members = heads(plain_trunk())
    before = [(copy.deepcopy(member.state_dict()), set(vars(member.trunk[0]))) for member in members]
    with pytest.raises(error, match=message):
        Ensemble(members, shared=shared)
    for member, (state, names) in zip(members, before, strict=True):
        assert_same(member.state_dict(), state)
        assert set(vars(member.trunk[0])) == names


def test_ensembles_inside_members():
    def team(**options):
        trunk = plain_trunk().requires_grad_(False)
        return Model(lambda self, x: self.inner(x), inner=Ensemble(heads(trunk), **options))

    with pytest.raises(ValueError, match="with a shared trunk"):
        Ensemble([team(shared=["trunk"]) for _ in range(2)])
    with pytest.raises(ValueError, match="cannot share 'inner'"):
        Ensemble([team()] * 2, shared="frozen")
    trunk = plain_trunk()
    check(
        [Model(through, trunk=trunk, head=Ensemble(nn.Linear(6, 2) for _ in range(2))) for _ in range(N)],
        torch.randn(5, 4),
    )


def test_copies_single_members_and_export():
    members, x = heads(normed_trunk().eval()), torch.randn(5, 4)
    ensemble, expected = Ensemble(members, shared=["trunk"]), loop(members, x)
    for twin in (copy.deepcopy(ensemble), pickle.loads(pickle.dumps(ensemble)), ensemble.float().double()):
        assert_same(twin(x), expected, 1e-5)
    program = torch.export.export(ensemble, (x,))
    assert_same(program.module()(x), ensemble(x))
    assert program.state_dict["trunk.0.weight"].shape == (6, 4)
    own = ensemble.member(1)
    assert_same(own(x), ensemble(x)[1])
    assert own.trunk[0].weight.data_ptr() != ensemble.trunk[0].weight.data_ptr()
    assert Ensemble([own, ensemble.member(2)]).trunk[0].weight.shape == (2, 6, 4)


def test_an_exported_trunk_updates_its_statistics_in_turn():
    members, x = heads(normed_trunk()), torch.randn(5, 4)
    with pytest.warns(abreast.SlowPathWarning):
        program = torch.export.export(Ensemble(members, shared=["trunk"]), (x,)).module()
    assert_same(program(x), loop(members, x))
    assert_same(program.get_buffer("trunk.1.running_var"), members[0].trunk[1].running_var)


def test_checkpoints():
    members, x = heads(normed_trunk().eval().requires_grad_(False)), torch.randn(5, 4)
    ensemble = Ensemble(heads(normed_trunk().eval()), shared=["trunk"])
    for source in (Ensemble(members, shared="frozen"), Ensemble(members), nn.ModuleList(members)):
        for assign in (False, True):
            (twin := copy.deepcopy(ensemble)).load_state_dict(source.state_dict(), assign=assign)
            assert_same(twin(x), loop(members, x))
    before = copy.deepcopy(ensemble.state_dict())
    with pytest.raises(RuntimeError, match=r"share 'trunk\.0\.weight', but in the checkpoint"):
        ensemble.load_state_dict(Ensemble(heads(normed_trunk(), count=1)[0] for _ in range(N)).state_dict())
    assert_same(ensemble.state_dict(), before)


def test_apply_and_assignment():
    def halve(module):
        if isinstance(module, nn.Linear):
            module.weight = nn.Parameter(module.weight.detach() / 2)

    members = heads(plain_trunk())
    ensemble = Ensemble(members, shared=["trunk"]).apply(halve)
    for member in members:
        member.apply(halve)
    ensemble.trunk[0].bias = nn.Parameter(torch.ones(6))
    members[0].trunk[0].bias = nn.Parameter(torch.ones(6))
    assert_matches(ensemble, members)
    with pytest.raises(ValueError, match="share 'bias'"):
        ensemble.trunk[0].bias = each(torch.ones(N, 6))
    with pytest.raises(RuntimeError, match="trunk that the members share"):
        ensemble.apply(lambda module: isinstance(module, nn.LayerNorm) and prune.identity(module, "weight"))
    assert_same(ensemble(x := torch.randn(5, 4)), loop(members, x))


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda ensemble: DataParallel(ensemble, sim(2)),
        lambda ensemble: DataParallel(ensemble, sim(2), shard=True),
        lambda ensemble: ModelParallel(ensemble, {"trunk": 0, "head": 1}),
        lambda ensemble: ModelParallel(ensemble, devices=sim(2)),
    ],
)
def test_over_devices(wrap, own):
    check(heads(normed_trunk()), each(torch.randn(N, 8, 4)) if own else torch.randn(8, 4), wrap=wrap)


@pytest.mark.parametrize("name", ["frozen", "batch norm"])
def test_a_compiled_step(name):
    ensemble = Ensemble(heads(TRUNKS[name]()), shared=["trunk"])
    assert Twins(model=ensemble, optimizer=lambda parameters: torch.optim.SGD(parameters, 0.1)).train()


def test_a_sweep_of_heads_on_a_trunk_that_trains_and_a_selection():
    members, rates, x = heads(plain_trunk()), [0.1, 0.02, 0.003], torch.randn(5, 4)
    ensemble, plain = Ensemble(members, shared=["trunk"]), nn.ModuleList(members)
    groups = [{"params": ensemble.trunk.parameters(), "lr": 0.01}, {"params": ensemble.head.parameters(), "lr": rates}]
    own = [{"params": member.head.parameters(), "lr": rate} for member, rate in zip(members, rates, strict=True)]
    ours, stock = abreast.optim.Adam(groups), torch.optim.Adam([{"params": members[0].trunk.parameters()}, *own], 0.01)
    for _ in range(3):
        for optimizer, y in [(ours, ensemble(x)), (stock, loop(plain, x))]:
            optimizer.zero_grad()
            probe(y).backward()
            optimizer.step()
    assert_matches(ensemble, members)
    ensemble.select_members([2, 0], ours)
    assert_matches(ensemble, [members[2], members[0]])


def test_lora_adapters_with_different_alphas():
    sizes = dict(hidden_size=8, num_hidden_layers=2, num_attention_heads=2, intermediate_size=8)
    base = transformers.BertModel(transformers.BertConfig(vocab_size=16, max_position_embeddings=8, **sizes))

    def adapter(alpha):
        config = peft.LoraConfig(r=2, lora_alpha=alpha, target_modules=["query", "value"], init_lora_weights=False)
        return peft.get_peft_model(copy.deepcopy(base), config).eval()

    members, ids = list(map(adapter, (1, 4, 16))), torch.randint(16, (2, 5))
    ensemble = Ensemble(members, shared="frozen")
    actual, report, _ = watched(ensemble, input_ids=ids)
    assert not report.fallbacks
    expected = torch.stack([member(input_ids=ids).pooler_output for member in members])
    assert_same(actual.pooler_output, expected)
    probe(actual.pooler_output).backward()
    probe(expected).backward()
    for name, parameter in ensemble.named_parameters():
        own = [member.get_parameter(name) for member in members]
        assert_same(*((parameter.grad, torch.stack([x.grad for x in own])) if "lora" in name else (parameter, own[0])))
    assert ensemble.member(2).peft_config["default"].lora_alpha == 16


def test_a_write_to_a_shared_weight_warns():
    def merge(self):
        self.trunk.bias.data += self.head.weight[0]

    with pytest.warns(abreast.SlowPathWarning), pytest.warns(UserWarning, match="writes to a parameter that"):
        Ensemble(heads(nn.Linear(4, 6), merge), shared=["trunk"])()
