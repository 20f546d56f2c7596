"""Arguments, results, random draws and the number of collectives."""

import copy
import gc
import random
import sys
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

import abreast
from abreast import _torch
from abreast._distributed import digests

from helpers.ranks import on_every_rank, own, uneven
from helpers.twins import assert_same, assert_same_state

pytestmark = pytest.mark.ranks(3)


class Of(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.linear, self.function = nn.Linear(4, 4), function

    def forward(self, x, other=None):
        return self.function(self.linear(x)) if other is None else self.function(self.linear(x), other)

    def sample(self, x):
        return x


def local(function, **options):
    module = Of(function)
    return abreast.DataParallel(copy.deepcopy(module), batch="local", **options), module


@pytest.mark.parametrize("batch", ["whole", "local"])
def test_each_rank_does_its_share(batch):
    model, x = abreast.DataParallel(Of(torch.tanh), batch=batch), torch.randn(9, 4)
    with abreast.explain() as report:
        y = model(x if batch == "whole" else own(x, (3, 3, 3)))
    assert len(y) == (9 if batch == "whole" else 3)
    assert report.flops["cpu"] == 2 * 3 * 4 * 4 and not report.fallbacks


@pytest.mark.parametrize("empty", [False, True])
@torch.no_grad()
def test_a_rank_gets_its_own_rows_back(empty):
    model, twin = local(lambda y: (y, y.flip(0), y.cumsum(0), y.T, y.mean(0), y[y[:, 0] > 0], y.shape[0]))
    x, rows = torch.randn(7, 4), uneven(7, empty)
    same, flipped, summed, turned, mean, chosen, size = model(own(x, rows))
    y = twin.linear(x)
    assert_same((same, flipped, summed), [own(each, rows) for each in (y, y.flip(0), y.cumsum(0))])
    assert_same((turned, mean, chosen, size), (same.T, y.mean(0), same[same[:, 0] > 0], 7))


@torch.no_grad()
def test_a_result_that_was_computed_whole_is_cut_with_a_warning():
    model, twin = local(lambda y: torch.stack([2 * row for row in y]))
    x = torch.randn(7, 4)
    with pytest.warns(abreast.SlowPathWarning, match="computed whole on every rank"):
        assert_same(model(own(x, uneven())), own(twin(x), uneven()))


@pytest.mark.parametrize("empty", [False, True])
def test_packed_sequences_with_lengths_on_each_rank(empty):
    class Reader(nn.LSTM):
        def forward(self, x, lengths):
            packed = pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
            return pad_packed_sequence(super().forward(packed)[0], batch_first=True)[0]

    twin, x, lengths, rows = Reader(3, 4), torch.randn(7, 5, 3), torch.randint(1, 6, (7,)), uneven(7, empty)
    model = abreast.DataParallel(copy.deepcopy(twin), batch="local", gather=False)
    ours, theirs = model(own(x, rows), own(lengths, rows)), twin(x, lengths)
    assert_same(abreast.gather(ours), theirs)
    for y in (ours, theirs):
        y.square().sum().backward()
    assert_same_state(model, twin)


def test_a_loss_on_uneven_plain_rows_warns_and_is_the_mean_of_the_ranks():
    model, twin = local(lambda y: (y, y.square().mean()))
    x = torch.randn(7, 4)
    model(own(x, uneven()))[1].backward()  # The model's own loss is the whole batch's, so this does not warn.
    model.zero_grad()
    with pytest.warns(UserWarning, match=r"unequal numbers of rows.*gather=False") as caught:
        model(own(x, uneven()))[0].square().mean().backward()
    assert caught[0].filename == __file__
    (sum(y.square().mean() for y in twin(x)[0].split(uneven())) / 3).backward()
    assert_same_state(model, twin)


def test_printing_on_one_rank_waits_for_nobody():
    model, _ = local(lambda y: (y, y.sum()), gather=False)
    y, total = model(own(torch.randn(7, 4), uneven()))
    if dist.get_rank() == 1:
        assert "this rank's rows" in repr(y) and "of=7" in f"{y}" and f"{total:.3f}" == f"{total.item():.3f}"


# Arguments that do not fit together. Every rank raises, and the next call works.


def test_whole_batches_that_differ():
    model, x = abreast.DataParallel(Of(torch.mul)), torch.arange(24.0).view(6, 4)
    for changed in (x + dist.get_rank(), x.roll(dist.get_rank(), 0), x.roll(dist.get_rank(), 1), x[dist.get_rank() :]):
        with pytest.raises(ValueError, match=r"'x' is .* on rank 0, but .* on rank 1.*batch='local'"):
            model(changed, 2)
    with pytest.raises(ValueError, match="'other' is 0 on rank 0, but 1 on rank 1"):
        model(x, other=dist.get_rank())
    model.scale = torch.tensor(dist.get_rank())
    with pytest.raises(ValueError, match="'scale' is"):
        model(x, 2)
    assert_same(model(x, 2), model.module(x, 2))


def test_a_checksum_widens_a_few_rows_at_a_time():
    x = torch.randn(9, 1021).bfloat16()
    summed = mock.Mock(side_effect=torch.sum)
    with mock.patch.object(torch.Tensor, "sum", lambda *args, **kwargs: summed(*args, **kwargs)):
        with mock.patch.object(digests, "_ROWS", 4):
            in_chunks = digests.checksums([x, x[:0]])
        assert max(call.args[0].numel() for call in summed.call_args_list) == 4 * 1021
    assert in_chunks == digests.checksums([x, x[:0]])


def test_local_arguments_that_do_not_fit():
    (model, twin), x = local(lambda y, other: y @ other.T), torch.randn(7, 4)
    rows, shared = own(x, uneven()), torch.randn(2, 4)
    with pytest.raises(ValueError, match=r"\[2, 4, 1\] of 'x' and \[2, 2, 2\] of 'other'.*dims=\{'other': None\}"):
        model(rows, shared)
    with pytest.raises(ValueError, match=r"shape \[rows, 4\] on rank 0, but .*\[rows, 5\] on rank 1.*Pad"):
        model(rows, torch.ones(len(rows), 4 + dist.get_rank()))
    with pytest.raises(ValueError, match=r"'other' is 2 on rank 0, but 4 on rank 1.*never joined"):
        model(rows, len(rows))
    sharing = abreast.DataParallel(model.module, batch="local", dims={"other": None})
    with pytest.raises(ValueError, match=r"'other' is .*checksum"):
        sharing(rows, shared + dist.get_rank())
    assert_same(sharing(rows, shared), twin(rows, shared))
    joining = abreast.DataParallel(model.module, batch="local", dims={"other": 0})
    assert_same(joining(rows, shared), twin(rows, shared.repeat(3, 1)))


def test_rows_or_state_inside_an_object_that_is_not_entered():
    class Batch:
        def __init__(self, **fields):
            self.fields = fields

    (model, twin), x = local(lambda y, other: y * other.fields["scale"]), torch.randn(7, 4)
    rows, rank = own(x, uneven()), dist.get_rank()
    for other in (Batch(scale=rows[:1]), torch.Generator().manual_seed(rank), {rank}):
        with pytest.raises(ValueError, match=r"'other' is .* on rank 0, but .* no other object"):
            model(rows, other)
    assert_same(model(rows, Batch(scale=x[:1], rank=rank)), twin(rows, Batch(scale=x[:1])))


def test_a_float_tensor_that_is_the_same_everywhere_warns():
    model, _ = local(torch.add)
    with pytest.warns(UserWarning, match=r"'other' is the same on every rank.*dims=\{'other': None\}"):
        model(own(torch.randn(6, 4), (2, 2, 2)), torch.randn(2, 4))


def test_many_tensors_in_one_call():
    model, twin = local(lambda y, others: y + sum(others))
    x, others = torch.randn(7, 4), torch.randn(60, 7, 4)
    assert_same(model(own(x, uneven()), list(own(others, uneven(), 1))), own(twin(x, others), uneven()))


def test_ranks_that_make_different_calls_or_models():
    model, x = abreast.DataParallel(Of(torch.tanh)), torch.ones(3, 4)
    with pytest.raises(RuntimeError, match=r"Rank 0 calls Of\.forward, but rank 2 calls Of\.sample"):
        (model.sample if dist.get_rank() == 2 else model)(x)
    with pytest.raises(RuntimeError, match=r"rank 1 calls Of.forward in eval mode"):
        model.train(dist.get_rank() != 1)(x)
    with pytest.raises(ValueError, match=r"'weight' is .*\[1, 2\].*\[2, 2\].*same model"):
        abreast.DataParallel(nn.Linear(2, 1 + dist.get_rank()))
    assert model.train()(x).shape == (3, 4)


# Random draws


@pytest.mark.parametrize("alike", [False, True])
def test_whole_draws_agree_and_pieces_draw_apart(alike):
    def draw(y):
        return torch.rand(()).item(), F.dropout(torch.ones_like(y).repeat(1, 20)), torch.randperm(50).tolist()

    (model, _), x = local(draw), own(torch.randn(3, 4), (1, 1, 1))
    runs = []
    for _ in range(2):
        torch.manual_seed(5 if alike else dist.get_rank())
        runs.append([model(x), model(x)])
    assert_same(*runs)
    (number, mask, order), (next_number, *_) = runs[0]
    assert number != next_number
    assert on_every_rank((number, order)) == [(number, order)] * 3
    assert len(set(map(repr, on_every_rank(mask.tolist())))) == 3
    assert len(set(on_every_rank(torch.rand(()).item()))) == (1 if alike else 3)


def test_python_and_numpy_draw_alike_inside_a_call_and_apart_outside():
    def seed():
        random.seed(dist.get_rank())
        np.random.seed(dist.get_rank())

    def draw(_=None):
        return random.random(), np.random.rand()

    (drawing, _), (quiet, _), x = local(draw), local(torch.tanh), own(torch.randn(3, 4), (1, 1, 1))
    seed()
    first, second, outside = drawing(x), drawing(x), draw()
    assert on_every_rank((first, second)) == [(first, second)] * 3 and not set(first) & set(second)
    assert len({number for pair in on_every_rank(outside) for number in pair}) == 6
    seed()
    expected = draw()
    seed()
    quiet(x)
    assert draw() == expected


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_repeats_its_dropout(reentrant):
    torch.manual_seed(dist.get_rank())
    model, _ = local(lambda y: (y, checkpoint(lambda y: F.dropout(y.exp()), y, use_reentrant=reentrant)), gather=False)
    y, dropped = model(torch.randn(5, 4))
    y.retain_grad()
    dropped.sum().backward()
    assert_same(*abreast.gather((y.grad, dropped)))


# Interrupts and memory


def test_ctrl_c_at_any_line_of_the_ranks_own_code_leaves_the_wrapper_working():
    (model, twin), x = local(torch.tanh), torch.randn(7, 4)
    model(rows := own(x, uneven()))

    def interrupt_at(step):
        def trace(frame, event, _):
            nonlocal step
            if frame.f_code.co_name in ("run", "within") and "_distributed" in frame.f_code.co_filename:
                if (step := step - 1) < 0:
                    raise KeyboardInterrupt
                return trace
            return None

        sys.settrace(trace)
        try:
            model(rows)
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(None)
        return False

    step = 0
    while interrupt_at(step):
        assert_same(model(rows), own(twin(x), uneven()))
        step += 1
    assert step > 20


@pytest.mark.parametrize(
    "options", [{"batch": "whole"}, {"batch": "local"}, {"batch": "local", "shard": True}], ids=str
)
def test_steps_leave_nothing_for_the_garbage_collector(options):
    def function(y, labels):
        return y, F.cross_entropy(F.batch_norm(y, None, None, training=True), labels)

    def step():
        x, labels = torch.randn(6, 4), torch.randint(4, (6,))
        y, loss = model(*(each if options["batch"] == "whole" else own(each, (2, 2, 2)) for each in (x, labels)))
        (y.mean() + loss).backward()

    model = abreast.DataParallel(Of(function), **options)
    for _ in range(4):
        step()
    gc.disable()
    try:
        step()
        before = len(gc.get_objects())
        for _ in range(10):
            step()
        grown = len(gc.get_objects()) - before
    finally:
        gc.enable()
    assert grown < 10


# Collectives


@contextmanager
def counted():
    counts = Counter()

    def counting(name, stock):
        return lambda *args, **kwargs: (counts.update([name]), stock(*args, **kwargs))[1]

    with (
        mock.patch.object(dist, "all_reduce", counting("all_reduce", dist.all_reduce)),
        mock.patch.object(_torch, "all_gather_single", counting("all_gather", _torch.all_gather_single)),
    ):
        before = _started()
        yield counts
        assert _started() - before == counts.total(), "some other collective ran"


def _started():
    return sum(group._get_sequence_number_for_group() for group in dist.distributed_c10d._world.pg_map)


REDUCTIONS = {
    "none": (0, lambda y, labels: y),
    "mean": (1, lambda y, labels: y.mean()),
    "cross entropy": (1, F.cross_entropy),
    "variance": (1, lambda y, labels: y.var(0)),
    "softmax": (1, lambda y, labels: y.softmax(0)),
    "norms and a loss": (3, lambda y, labels: F.cross_entropy(nn.BatchNorm1d(4)(y).exp().log_softmax(0), labels)),
}


@pytest.mark.parametrize("name", REDUCTIONS)
def test_one_collective_for_the_sizes_and_one_each_way_for_a_reduction(name):
    count, function = REDUCTIONS[name]
    model, _ = local(function)
    with counted() as forward:
        y = model(own(torch.randn(6, 4), (2, 2, 2)), torch.tensor([0, 1]))
    with counted() as backward:
        y.square().sum().backward()
    assert forward.total() == 1 + count
    # One bucket, as in DDP. The new BatchNorm is not the model's, so its weight and bias are averaged where they act.
    assert backward.total() == 1 + count + 2 * ("norms" in name)
