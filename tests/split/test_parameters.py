"""A parameter that is dealt over devices trains, saves and loads as the plain one does, and stays where it is."""

import copy
import io
from functools import partial

import pytest
import torch
from torch import nn

import abreast
from abreast._split.parameters import Dealt, deal, dealer_of, rows_from, turn_into, whole

import simdevices
from helpers.twins import assert_same

pytestmark = pytest.mark.usefixtures("float64")


def dealer(count=3):
    return dealer_of(tuple(torch.device("sim", index) for index in range(count)))


def twins(rows=7, count=3):
    plain = nn.Linear(4, rows).to("sim:0")
    dealt = copy.deepcopy(plain)
    turn_into(dealt.weight, deal(dealt.weight, dealer(count)))
    return plain, dealt


def step(model, optimizer):
    optimizer.zero_grad()
    (model.weight.sin().sum() * model.bias.cos().sum()).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()


def saved(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def on_cpu(value):
    return abreast.gather(value, "cpu")


OPTIMIZERS = {
    "Adam": torch.optim.Adam,
    "foreach AdamW": partial(torch.optim.AdamW, foreach=True, amsgrad=True),
    "foreach SGD": partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1, foreach=True),
    "RMSprop": torch.optim.RMSprop,
}


@pytest.mark.parametrize("rows", [7, 2, 1])
@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_stock_optimizers_step_and_resume_on_other_devices(make, rows):
    (plain, dealt), resumed = twins(rows), twins(rows, 2)[1]
    stock, optimizer, later = (make(model.parameters()) for model in (plain, dealt, resumed))
    for _ in range(2):
        step(plain, stock)
        with abreast.explain() as report:
            step(dealt, optimizer)
    assert not report.fallbacks
    resumed.load_state_dict(saved(dealt.state_dict()))
    later.load_state_dict(saved(optimizer.state_dict()))
    assert {type(x) for x in later.state[resumed.weight].values() if x.ndim} == {Dealt}
    step(plain, stock)
    step(resumed, later)
    assert_same(on_cpu(dict(resumed.state_dict())), on_cpu(dict(plain.state_dict())))


def test_fused_adam_and_the_scaler_work_piece_by_piece():
    plain = nn.Parameter(torch.randn(5, 3))
    dealt = deal(plain, dealer_of((torch.device("cpu"),) * 2))
    for weight in (plain, dealt):
        optimizer, scaler = torch.optim.Adam([weight], 0.1, fused=True), torch.amp.GradScaler("cpu")
        with abreast.explain() as report:
            for factor in (1, torch.inf, 1):
                optimizer.zero_grad()
                scaler.scale((weight.sin() * factor).sum()).backward()
                scaler.step(optimizer)
                scaler.update()
        assert not report.fallbacks and scaler.get_scale() == 2**15
    assert_same(on_cpu(dealt.detach()), plain.detach())


def test_it_stays_the_same_object_and_keeps_its_gradient_and_attributes():
    model = nn.Linear(4, 7).to("sim:0")
    weight, values = model.weight, model.weight.detach().cpu()
    weight.no_decay, weight.grad = True, torch.ones_like(weight)
    turn_into(weight, deal(weight, dealer()))
    assert [piece.grad.device.index for piece in weight.pieces] == [0, 1, 2]
    other = copy.deepcopy(model.float())
    assert model.weight is weight and {piece.dtype for piece in weight.pieces} == {torch.float32}
    assert isinstance(other.weight, nn.Parameter) and other.weight.no_decay and other.weight.slots == (0, 1, 2)
    turn_into(weight, whole(weight, torch.device("cpu")))
    assert type(weight) is nn.Parameter and vars(weight) == {"no_decay": True}
    assert_same((weight.detach(), weight.grad), (values.float(), torch.ones(7, 4, dtype=torch.float32)))


@pytest.mark.parametrize("indices", [[6, 0, 3, 3, 1, 5, 0, 2], [4], [5, 1], list(range(7))])
def test_only_the_rows_that_change_their_device_move(indices):
    x = deal(values := torch.randn(7, 100), dealer())
    rows_from(x, indices)  # The first use of a link tests it.
    with simdevices.record() as log:
        taken = rows_from(x, indices)
    assert_same(on_cpu(taken), values[indices])
    owners = [0] * len(indices) if taken.axis is None else taken.partition.owners
    moved = sum(x.partition.owners[row] != owner for row, owner in zip(indices, owners, strict=True))
    assert sum(size for link, size in log.copied_bytes.items() if "cpu" not in link) == moved * values[0].nbytes
