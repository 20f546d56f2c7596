"""Ranks that pad to their own lengths, against one process on the joined batch."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import abreast
from abreast._explain.report import forgetting

from helpers.ranks import own
from helpers.twins import assert_same, assert_same_state

pytestmark = pytest.mark.ranks(3)
PAD = {"ids": 0, "labels": -100}
#: The lengths of each rank's sequences.
BATCHES = [[[3, 5], [7, 2, 4], [2]], [[], [4, 9], [3, 3]], [[5], [5, 2], [5]], [[], [], [2, 3]]]


def collate(sequences, fill, length=12):
    """`length` is that of a batch with no rows."""
    return pad_sequence(sequences, True, fill) if sequences else torch.zeros(0, length, dtype=torch.int64)


def sentences(lengths):
    """This rank's, and all."""
    each = [[torch.randint(1, 11, (length,)) for length in on_rank] for on_rank in lengths]
    return each[dist.get_rank()], [x for on_rank in each for x in on_rank]


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions, self.head = nn.Embedding(11, 6), nn.Embedding(9, 6), nn.Linear(6, 11)

    def forward(self, ids, labels=None):
        hidden = self.tokens(ids) + self.positions(torch.arange(ids.shape[1]))
        attention = (hidden @ hidden.mT).masked_fill(ids[:, None] == 0, -1e9).softmax(-1)
        logits = self.head(attention @ hidden)
        loss = None if labels is None else F.cross_entropy(logits.view(-1, 11), labels.view(-1))
        return {"loss": loss, "logits": logits, "attention": attention, "flat": logits.view(-1, 11), "ids": ids}


class Of(nn.Linear):
    def __init__(self, function, features=4):
        super().__init__(3, features)
        self.function = function

    def forward(self, x, other=None):
        return self.function(super().forward(x), other)


def pair(twin, **options):
    return abreast.DataParallel(copy.deepcopy(twin), batch="local", **options), twin


@pytest.mark.parametrize("shard", [False, True])
def test_the_loss_is_that_of_the_joined_batch_and_results_have_the_ranks_own_length(shard):
    model, twin = pair(Tagger(), pad=PAD, shard=shard)
    for lengths in BATCHES:
        (mine, everyones), rows = sentences(lengths), list(map(len, lengths))
        ours = model(ids := collate(mine, 0), labels=collate(mine, -100))
        theirs = twin(collate(everyones, 0), collate(everyones, -100))
        assert_same(ours["loss"], theirs["loss"])
        count, length = ids.shape
        assert ours["ids"] is ids and ours["attention"].shape == (count, length, length)
        assert_same(ours["logits"].view(-1, 11), ours["flat"])
        if count:
            assert_same(ours["logits"], own(theirs["logits"], rows)[:, :length])
            assert_same(ours["attention"], own(theirs["attention"], rows)[:, :length, :length])
        for each in (ours, theirs):
            each["loss"].backward()
    grads = [p.grad.full_tensor() if shard else p.grad for p in model.parameters()]
    assert_same(grads, [p.grad for p in twin.parameters()])


def test_a_scripts_own_loss_line_is_the_mean_of_the_ranks_or_with_split_labels_that_of_the_batch():
    def loss_line(logits, labels):
        return F.cross_entropy(logits.view(-1, 11), labels.view(-1))

    (model, twin), (mine, everyones) = pair(Tagger(), pad=PAD), sentences([[3, 5], [7, 2], [2, 2]])
    ids, labels = collate(everyones, 0), collate(everyones, -100)
    with pytest.warns(UserWarning, match="or of padded positions.*gather=False"):
        loss_line(model(collate(mine, 0))["logits"], collate(mine, -100)).backward()
    (sum(map(loss_line, twin(ids)["logits"].split(2), labels.split(2))) / 3).backward()
    assert_same_state(model, twin)
    model, twin = pair(Tagger(), pad=PAD, gather=False)
    loss_line(model(collate(mine, 0))["logits"], abreast.split(collate(mine, -100), pad=-100)).backward()
    twin(ids, labels)["loss"].backward()
    assert_same_state(model, twin)


def test_a_result_goes_on_to_a_second_model():
    first, second = pair(Of(lambda y, _: y.sin(), 3), pad={"x": 0}), pair(Of(lambda y, _: y.cos().sum()), pad={"x": 0})
    x, lengths = torch.randn(6, 7, 3), torch.tensor([5, 7, 2])
    with pytest.warns(UserWarning, match="padded positions"):
        second[0](first[0](own(x, (2, 2, 2))[:, : lengths[dist.get_rank()]])).backward()
    second[1](first[1](x) * (torch.arange(7) < lengths.repeat_interleave(2)[:, None])[..., None]).backward()
    assert_same_state(*first)
    assert_same_state(*second)


def test_keys_of_a_dict_and_one_tensor_with_two_fills():
    class TakesBatch(Tagger):
        def forward(self, batch):
            batch.update(super().forward(batch["ids"], batch["labels"]))
            return batch

    (model, twin), lengths = pair(TakesBatch(), pad=PAD), [[3, 3], [7], [2, 2]]
    mine, everyones = sentences(lengths)
    batch = dict.fromkeys(("ids", "labels"), ids := collate(mine, 0))
    assert model(batch) is batch and batch["ids"] is batch["labels"] is ids
    assert batch["logits"].shape == (*ids.shape, 11)
    assert_same(batch["loss"], twin({"ids": collate(everyones, 0), "labels": collate(everyones, -100)})["loss"])
    with pytest.raises(ValueError, match=r"'labels' is .*\[rows, 3\] on rank 0.*pad=\{'labels': 0\}"):
        pair(Tagger(), pad={"ids": 0})[0](ids, ids)


def test_images_get_their_gradients_and_writes_back():
    class Segmenter(nn.Conv2d):
        def forward(self, images, masks):
            masks.mul_(2)
            scores = super().forward(images)
            return scores, (scores * masks).mean()

    model, twin = pair(Segmenter(2, 1, 3, padding=1), pad={"images": 0.5, "masks": 0})
    images = [torch.randn(rows, 2, *size, requires_grad=True) for rows, size in ((2, (4, 6)), (1, (6, 5)), (2, (5, 5)))]
    mine = images[dist.get_rank()].detach().requires_grad_()
    masks, (height, width) = torch.ones_like(mine[:, :1]), mine.shape[2:]
    scores, loss = model(mine, masks)

    def joined(tensors, fill):
        return torch.cat([F.pad(x, (0, 6 - x.shape[3], 0, 6 - x.shape[2]), value=fill) for x in tensors])

    whole, expected = twin(joined(images, 0.5), joined([torch.ones_like(x[:, :1]) for x in images], 0))
    assert_same((scores, loss), (own(whole, (2, 1, 2))[..., :height, :width], expected))
    loss.backward()
    expected.backward()
    assert_same((mine.grad, masks), (images[dist.get_rank()].grad, torch.full_like(masks, 2)))
    assert_same_state(model, twin)


@torch.inference_mode()
def test_time_first_and_two_lengths():
    def function(y, other):
        return y, y.flatten(0, 1), other + y.sum(0)[:, 0], y[1:], y[:, ::2]

    (model, _), rank = pair(Of(function), dim=1, pad={"x": 0, "other": 0}), dist.get_rank()
    x, other = torch.randn(5 + rank, 2, 3) + rank, torch.randn(9 - 3 * rank, 2) + rank
    y, flat, summed, shifted, halved = model(x, other)
    assert_same((y, flat, halved), (F.linear(x, model.weight, model.bias), y.flatten(0, 1), y[:, :1]))
    assert summed.shape == other.shape and shifted.shape == (6, 2, 4)


def test_an_ensemble_with_one_input_or_with_one_for_each_member():
    members, rank = [Of(lambda y, _: y) for _ in range(3)], dist.get_rank()
    model, x = (
        abreast.DataParallel(abreast.Ensemble(members), batch="local", pad={"x": 0}),
        torch.randn(3, 2, 5 + rank, 3),
    )
    assert_same(model(x[rank]), torch.stack([member(x[rank]) for member in members]))
    assert_same(model(abreast.each(x)), torch.stack([member(y) for member, y in zip(members, x, strict=True)]))


@torch.no_grad()
def test_a_size_that_is_the_length_by_chance():
    def call(model, lengths):
        return model(torch.randn(2, lengths[dist.get_rank()], 3) + dist.get_rank()).shape[1:]

    pooling, _ = pair(Of(lambda y, _: y.mean(1)), pad={"x": 0})
    with pytest.warns(UserWarning, match="cannot tell yet.*several sizes are 4"):
        assert call(pooling, (2, 4, 1)) == (4,)
    tagging, _ = pair(Of(lambda y, _: y), pad={"x": 0})
    for lengths in ((2, 5, 1), (2, 4, 1)):  # The first call settles it.
        assert call(tagging, lengths) == (lengths[dist.get_rank()], 4) and call(pooling, lengths) == (4,)
    with pytest.warns(UserWarning, match="cannot tell yet.*axis 2"), pytest.warns(UserWarning, match="takes axis 1"):
        assert call(pair(Of(lambda y, _: y), pad={"x": 0})[0], (2, 4, 1)) == ((2, 4, 1)[dist.get_rank()], 4)
    for size, function in (
        (8, lambda y, _: y.mean(1).repeat(1, 2)),
        (12, lambda y, _: y.repeat(1, 1, 3).mean(1)),
        (6, lambda y, _: y.mean(1) @ y.mean(1).T),
        (9, lambda y, _: y.mean(1) @ torch.ones(4, 9)),
    ):
        with pytest.warns(UserWarning, match=f"cannot tell yet.*several sizes are {size}"):
            assert call(pair(Of(function), pad={"x": 0})[0], (2, size, 1)) == (size,)


@torch.no_grad()
def test_an_axis_that_is_cut_in_doubt_warns_at_once():
    class Queries(nn.Embedding):
        def forward(self, x):
            return self.weight @ x.mT @ x

    x = torch.randn(2, (2, 7, 1)[dist.get_rank()], 3) + dist.get_rank()
    for twin in (Queries(7, 3), Of(lambda y, _: y[:, :1].repeat(1, 7, 1))):
        model, forget = pair(twin, pad={"x": 0})[0], forgetting()
        with pytest.warns(UserWarning, match="takes axis 1.*7 long by chance"):
            model(x)
        forget()
    with pytest.warns(UserWarning, match="always 7 long, so those results were wrong"):
        assert model(x[:, :5]).shape[1] == 7


def test_padding_on_the_left_warns():
    ids = torch.tensor([[0, 4, 2], [1, 2, 3]]) if dist.get_rank() else torch.ones(2, 5).long()
    with pytest.warns(UserWarning, match="'ids' seems to be padded on the left") if dist.get_rank() else nullcontext():
        pair(Tagger(), pad=PAD)[0](ids)
    pair(Tagger(), pad=PAD)[0](ids + 1, ids.masked_fill(ids == 0, -100))  # A prompt that has no labels.


def test_what_pad_cannot_mend_raises_on_every_rank():
    (model, _), rank = pair(Of(lambda y, other: y.sum()), pad={"x": 0}), dist.get_rank()
    with pytest.raises(ValueError, match=r"'x' is .*\[rows, any\] on rank 0, but .*\[rows, any, any\] on rank 1"):
        model(torch.ones(2, *[3] * (1 + rank)))
    x = torch.randn(2, 3) + rank
    with pytest.raises(ValueError, match="differ in their order or keywords"):
        pair(model.module)[0](x, x if rank else x.clone())
    for number in (rank, rank / 2, torch.tensor(rank)):
        with pytest.raises(ValueError, match=r"'other' is .*all_reduce.*seed.*torch\.full\(\(rows,\), other\)"):
            model(x, number)
    with pytest.raises(TypeError, match="pad maps names to the number"):
        pair(Tagger(), pad=["ids"])
