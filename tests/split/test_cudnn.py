"""RNNs whose weights cuDNN has flattened, as it has on the simulated devices."""

import copy

import pytest
import simcudnn
import torch
from torch import nn
from torch.nn.utils import prune

import abreast
from abreast._dispatch.stack import BOTTOM
from abreast._dispatch.transform import Transform
from abreast._ops import families

from helpers.members import Model
from helpers.steps import Twins
from helpers.twins import assert_same, assert_same_state, probe, sim

pytestmark = pytest.mark.usefixtures("float64")


class Blocks(Transform):
    """The memory of the weights that each RNN kernel gets. It is None if cuDNN would have to copy them."""

    level = BOTTOM

    def __init__(self):
        self.seen = []

    def plain(self, op):
        if op.name in families.RNNS:
            weights = op["params"]
            self.seen.append(weights[0].untyped_storage() if simcudnn.is_one_block(weights, op["has_biases"]) else None)
        return op.run()


def decode(model, x):
    state, results = None, []
    for step, token in enumerate(x.split(1, 1)):
        model.between(model.rnn, step)
        y, state = model.rnn(token, state)
        results.append(y)
    return torch.cat(results, 1)


def decoder(kind=nn.LSTM, between=lambda rnn, step: None, **options):
    return Model(decode, rnn=kind(3, 4, 2, batch_first=True, **options), between=between)


def assert_same_steps(model, twin):
    for _ in range(2):
        x = torch.randn(7, 3, 3, device="sim:0")
        results = [each(x) for each in (model, twin)]
        assert_same(*results)
        for result in results:
            probe(result).backward()
        assert_same_state(model, twin)


@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.parametrize("dropout", [0.0, 1e-300])
@pytest.mark.parametrize(
    ("kind", "options"),
    [(nn.LSTM, {"bidirectional": True}), (nn.LSTM, {"proj_size": 2, "bias": False}), (nn.GRU, {"bias": False})],
)
def test_each_device_has_one_block_for_a_whole_call(kind, options, dropout, shard):
    twin = decoder(kind, dropout=dropout, **options).to("sim:0")
    model = abreast.DataParallel(copy.deepcopy(twin), sim(3), shard=shard)
    assert simcudnn.is_one_block(list(model.rnn.parameters()), twin.rnn.bias)
    assert_same_steps(model, twin)
    for grad in (True, False):
        with (blocks := Blocks()).active(), torch.set_grad_enabled(grad):
            model(torch.randn(7, 3, 3))
        assert None not in blocks.seen
        assert shard or len(set(map(id, blocks.seen))) == 3 * (2 if dropout else 1)  # Shards are fetched for each use.


@pytest.mark.parametrize("is_flat", [False, True])
def test_what_follows_in_a_bucket_is_not_taken_for_biases(is_flat):
    rnn = nn.RNN(16, 16, bias=False, batch_first=True)
    twin = Model(lambda self, x: self.head(self.rnn(x)[0]), rnn=rnn, head=nn.Linear(16, 2)).to("sim:0")
    model = abreast.DataParallel(copy.deepcopy(twin), sim(3))
    for weight in () if is_flat else model.rnn.parameters():
        weight.data = weight.data.clone()
    with (blocks := Blocks()).active():
        assert_same(model(x := torch.randn(7, 3, 16, device="sim:0")), twin(x))
    assert len(blocks.seen) == 4 and None not in blocks.seen


def flattens(rnn, step):
    """nn.DataParallel has taught users to."""
    rnn.flatten_parameters()


def writes(rnn, step):
    if step == 1:
        rnn.weight_hh_l1.data.mul_(2)


def flattens_and_writes(rnn, step):
    flattens(rnn, step)
    writes(rnn, step)


def moves_and_writes(rnn, step):
    rnn.weight_ih_l0.data = rnn.weight_ih_l0.data.clone()
    flattens_and_writes(rnn, step)


WRAPPERS = {
    "DataParallel": lambda model: abreast.DataParallel(model, sim(3)),
    "sharded": lambda model: abreast.DataParallel(model, sim(3), shard=True),
    "planned": lambda model: abreast.ModelParallel(model, devices=sim(2)),
    "micro-batches": lambda model: abreast.ModelParallel(model, {"": "sim:0", "rnn": "sim:1"}, microbatches=2),
    "replicas": lambda model: abreast.ModelParallel(model, devices=sim(2), replicas=2),
}


@pytest.mark.parametrize("between", [flattens, writes, flattens_and_writes, moves_and_writes])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_model_that_flattens_or_changes_its_weights_in_forward(wrapper, between):
    twin = decoder(between=between).to("sim:0")
    model = WRAPPERS[wrapper](copy.deepcopy(twin))
    if between is flattens:
        assert_same_steps(model, twin)
    for _ in range(2):
        with torch.no_grad():
            assert_same(model(x := torch.randn(7, 3, 3, device="sim:0")), twin(x))


def with_a_computed_weight():
    def forward(model, x):
        model.rnn.weight_hh_l0 = model.raw * 2
        return decode(model, x)

    model = decoder(between=flattens)
    model.function, model.raw = forward, model.rnn._parameters.pop("weight_hh_l0")
    model.rnn.weight_hh_l0 = None
    return model


@pytest.mark.parametrize("wrapper", ["sharded", "micro-batches"])
def test_a_weight_that_is_computed_on_another_device(wrapper):
    model, twin = WRAPPERS[wrapper](copy.deepcopy(twin := with_a_computed_weight())), twin.to("sim:0")
    with torch.inference_mode():
        assert_same(model(x := torch.randn(7, 3, 3, device="sim:0")), twin(x))
    assert model.raw.device != model.rnn.weight_ih_l0.device
    assert_same_steps(model, twin)


def test_sharding_a_pruned_rnn_that_is_on_a_device():
    """Its computed weight is a plain attribute, which stays behind until the next call."""
    model, twin = (decoder(between=flattens).to("sim:0") for _ in range(2))
    model.load_state_dict(twin.state_dict())
    for each in (model, twin):
        prune.l1_unstructured(each.rnn, "weight_hh_l0", 0.5)
    assert_same_steps(WRAPPERS["sharded"](model), twin)


def test_flattening_still_mends_weights_that_something_has_moved():
    rnn = abreast.DataParallel(decoder(between=flattens), sim(2)).rnn
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(rnn.parameters()), rnn.parameters())
    assert not simcudnn.is_one_block(list(rnn.parameters()), True)
    rnn.flatten_parameters()
    assert simcudnn.is_one_block(list(rnn.parameters()), True)


@pytest.mark.parametrize("options", [{}, {"fuse": False}, {"devices": sim(2)}, {"shared": ["rnn"]}])
def test_members_that_flatten_in_forward_keep_their_stacks(options):
    first = decoder(between=flattens).to("sim:0")
    members = [copy.deepcopy(first) if "shared" in options else decoder(between=flattens).to("sim:0") for _ in range(3)]
    ensemble, x = abreast.Ensemble(copy.deepcopy(members), **options), torch.randn(7, 3, 3, device="sim:0")
    for _ in range(2):
        assert_same(ensemble(x), torch.stack([member(x) for member in members]))
        with torch.no_grad():
            for parameter in (*ensemble.parameters(), *nn.ModuleList(members).parameters()):
                parameter.mul_(2)


@pytest.mark.parametrize("devices", [0, 1, 2])
def test_a_compiled_step_of_a_model_that_flattens_in_forward(devices):
    model = decoder(between=flattens).to("sim:0")
    model = abreast.DataParallel(model, sim(devices)) if devices else model
    twins = Twins(model=model, optimizer=lambda parameters: torch.optim.SGD(parameters, 0.1))
    assert twins.train(lambda: abreast.gather((torch.randn(4, 1, 3), torch.randn(4, 1, 4)), "sim:0"))
