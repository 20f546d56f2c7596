"""Lists with an entry for each sample, evaluation on unequal numbers of batches, and SyncBatchNorm."""

import copy
import gc
import threading
import warnings
import weakref
from contextlib import nullcontext
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast
from abreast import _torch
from abreast._distributed import ranks
from abreast._distributed.world import World
from abreast._explain.report import forgetting

from helpers.after_linear import Of
from helpers.around import whole
from helpers.ranks import own, uneven
from helpers.twins import assert_same, assert_same_state, fresh, probe

pytestmark = pytest.mark.ranks(3)


def mine(entries, rows):
    return entries[sum(rows[: dist.get_rank()]) :][: rows[dist.get_rank()]]


def pair(twin, **options):
    return abreast.DataParallel(copy.deepcopy(twin), batch="local", **options), twin


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.head = nn.Sequential(nn.Conv2d(3, 5, 1), nn.BatchNorm2d(5)), nn.Linear(5, 4)

    def forward(self, images, targets=None):
        batch = images[0].new_zeros(len(images), 3, *(max(x.shape[axis] for x in images) for axis in (1, 2)))
        for padded, x in zip(batch, images, strict=True):
            padded[:, : x.shape[1], : x.shape[2]].copy_(x)
        boxes = self.head(self.backbone(batch).flatten(2).mT)
        if targets is None:
            return [{"boxes": each[each[:, 0] > 0], "size": x.shape} for each, x in zip(boxes, images, strict=True)]
        errors = [(y[t["labels"]] - t["boxes"]).abs().sum() * t["id"] for y, t in zip(boxes, targets, strict=True)]
        return {"loss": sum(errors) / sum(len(t["boxes"]) for t in targets)}


def detection_batch(count):
    images = [torch.randn(3, 2 + i % 2, 3 + i % 3) for i in range(count)]
    objects = [(i + 3) % 4 for i in range(count)]
    return images, [
        {"boxes": torch.randn(n, 4), "labels": torch.randint(6, (n,)), "id": torch.tensor(n)} for n in objects
    ]


def test_a_detector_trains_and_predicts_as_in_one_process():
    model, twin = pair(Detector(), dims={"images": 0, "targets": 0})
    for rows in ((1, 1, 1), uneven(), uneven(empty=True), (0, 0, 2), (3, 3, 3)):
        images, targets = detection_batch(sum(rows))
        ours, theirs = model(tuple(mine(images, rows)), mine(targets, rows)), twin(images, targets)
        assert_same(ours, theirs)
        for each in (ours, theirs):
            each["loss"].backward()
        assert_same_state(model, twin)
        with torch.no_grad():
            assert_same(model(mine(images, rows)), mine(twin(images), rows))


@pytest.mark.parametrize("empty", [False, True])
def test_names_are_joined_and_come_back_as_the_ranks_own(empty):
    def function(h, names):
        weights = torch.tensor([float(len(name)) for name in names])
        return (h.sum(1) * weights).mean(), names, {"upper": [name.upper() for name in names]}, [h] * 7

    x, names, rows = torch.randn(7, 4), ["a" * i for i in range(7)], uneven(7, empty)
    for kind in (list, tuple, np.array):
        model, twin = pair(Of(function), dims={"other": 0})
        loss, back, made, layers = model(own(x, rows), given := kind(mine(names, rows)))
        assert_same((loss, layers), (twin(x, names)[0], [own(twin(x, names)[3][0], rows)] * 7))
        assert back is given and list(given) == mine(names, rows)
        assert made == {"upper": [name.upper() for name in given]}


@dataclass
class Target:
    points: torch.Tensor
    name: str


class Boxes(torch.Tensor):
    pass


def test_lists_inside_a_batch_and_what_the_model_writes_to_them():
    class Marks(nn.Linear):
        def forward(self, batch):
            y, targets = super().forward(batch["x"]), batch["targets"]
            assert [(type(t.points), t.points.unit) for t in targets] == [(Boxes, "pixels")] * 7
            for i, target in enumerate(targets):
                target.points.add_(1)
                batch["paths"][i] += target.name
            batch["scores"] = [row * len(t.points) for row, t in zip(y, targets, strict=True)]
            return y.sum()

    def batch_of(rows):
        targets = [Target(torch.ones(i, 2).as_subclass(Boxes), str(i)) for i in rows]
        for target in targets:
            target.points.unit = "pixels"
        return {"x": x[list(rows)], "targets": targets, "paths": ["data/"] * len(rows)}

    (model, twin), x, rows = pair(Marks(4, 2), dims={"batch": 0}), torch.randn(7, 4), uneven(7, empty=True)
    ours, theirs = batch_of(mine(range(7), rows)), batch_of(range(7))
    assert_same(model(ours), twin(theirs))
    assert ours["paths"] == mine(theirs["paths"], rows)
    assert_same(ours["scores"], mine(theirs["scores"], rows))
    assert [t.points.tolist() for t in ours["targets"]] == [t.points.tolist() for t in mine(theirs["targets"], rows)]


@pytest.mark.parametrize("rows", [(2, 2, 2), (0, 4, 2)], ids=str)
def test_entries_that_need_a_gradient(rows):
    model, twin = pair(Of(lambda h, other: sum((y * x).sin().sum() for y, x in zip(h, other))), dims={"other": 0})  # noqa: B905
    x, entries = torch.randn(6, 4), [torch.randn(i, 4, requires_grad=i != 2) for i in range(6)]
    ours = fresh(mine(entries, rows))
    model(own(x, rows), ours).backward()
    twin(x, entries).backward()
    assert_same([x.grad for x in ours], [x.grad for x in mine(entries, rows)])
    assert_same_state(model, twin)


def test_a_loss_on_the_ranks_own_entries_is_the_mean_of_the_ranks():
    model, twin = pair(Of(lambda h, counts: [(h - h.mean(0))[i, :n] for i, n in enumerate(counts)]), dims={"other": 0})
    x, counts = torch.randn(6, 4), [1, 4, 0, 0, 2, 3]
    probe(model(own(x, (2, 2, 2)), mine(counts, (2, 2, 2)))).backward()
    (probe(twin(x, counts)) / 3).backward()
    assert_same_state(model, twin)


def test_own_entries_go_on_to_a_second_model():
    class Pools(nn.Linear):
        def forward(self, *args):
            return super().forward(torch.stack([x.sum(0) for x in args[0]])).sin().sum() * args[1]

    first = pair(Of(lambda h, counts: [y.expand(n, 4) for y, n in zip(h, counts, strict=True)]), dims={"other": 0})
    second, x, counts = pair(Pools(4, 2), dims={"args": "samples"}), torch.randn(6, 4), [1, 4, 0, 0, 2, 3]
    second[0](first[0](own(x, (2, 2, 2)), mine(counts, (2, 2, 2))), 2).backward()
    second[1](first[1](x, counts), 2).backward()
    assert_same_state(*first)
    assert_same_state(*second)


def test_a_list_that_could_have_samples_or_views():
    x, entries, rows = torch.randn(6, 4), list(torch.randn(6, 2, 3)), (2, 2, 2)
    count = Of(lambda h, other: len(other))
    with pytest.warns(UserWarning, match=r"takes it for the second.*'other': 'samples'.*'other': -2"):
        assert pair(count, dims={"other": 0})[0](own(x, rows), mine(entries, rows)) == 2
    assert pair(count, dims={"other": -2})[0](own(x, rows), mine(entries, rows)) == 2
    assert pair(count, dims={"other": "samples"})[0](own(x, rows), mine(entries, rows)) == 6
    samples, views = (pair(count, dims={"other": 0})[0] for _ in range(2))  # An earlier call settles it.
    x, entries = own(x, rows), mine(entries, rows)
    with pytest.warns(UserWarning, match="has joined 'other', as it has as many entries"):
        assert samples(x, [{"y": y[:1]} for y in entries]) == samples(x, [{"y": y} for y in entries]) == 6
    assert views(x[:1], [y[:1] for y in entries]) == views(x, entries) == 2


def unpacked(other):
    support, query = other
    return support, query


def indexed(other):
    return other[0], other[1]


@pytest.mark.parametrize("take", [unpacked, indexed])
@pytest.mark.parametrize(("axis", "width", "first_call"), [(0, 4, [6, 2]), (0, 5, [2]), (-2, 4, [2])])
def test_tensors_with_rows_of_their_own_are_each_joined_in_a_list_as_long_as_the_batch(axis, width, first_call, take):
    def function(h, other):
        calls.append(len(other))
        support, query = take(other)
        return (h @ h.T).sin().sum() + h @ support.mean(0), query * 2

    (model, twin), calls = pair(Of(function), dims={"other": axis}), []
    x, support, query = torch.randn(6, 4), torch.randn(15, 4), torch.randn(9, width)
    for _ in range(2):
        with pytest.warns(UserWarning, match="for the second") if width == 5 and not calls else nullcontext():
            found = model(own(x, (2, 2, 2)), [own(support, (5, 5, 5)), own(query, (3, 3, 3))])
    assert calls == [*first_call, 2]
    scores, doubled = twin(x, [support, query])
    assert_same(found, (own(scores, (2, 2, 2)), own(doubled, (3, 3, 3))))


def matched(h, boxes):
    costs = torch.cdist(h, torch.cat(boxes)).split([len(x) for x in boxes], -1)
    return sum(cost[i].min() for i, cost in enumerate(costs))


def counted(h, boxes):
    return h.sum() / len(boxes)


def concatenated(h, boxes):
    return h.sum() * torch.cat(boxes).cumsum(0).sum()


@pytest.mark.parametrize("function", [matched, counted, concatenated])
def test_targets_of_any_length_are_samples_though_the_model_would_take_them_either_way(function):
    warnings.filterwarnings("ignore", "abreast has joined 'other'")
    model, twin = pair(Of(function), dims={"other": 0})
    x, boxes = torch.randn(6, 4), [torch.randn(n, 4) for n in (3, 1, 1, 5, 4, 4)]
    assert_same(model(own(x, (2, 2, 2)), mine(boxes, (2, 2, 2))), twin(x, boxes))


#: Entries that are not alike are first taken for tensors with rows of their own.
WIDTHS = 4, 1
PAIRINGS = {
    "zip": lambda h, boxes: sum((y * x).sum() for x, y in zip(boxes, h, strict=False)),
    "index": lambda h, boxes: sum((h[i] * x).sum() for i, x in enumerate(boxes)),
    "stack": lambda h, boxes: (h * torch.stack([x.sum(0).expand(4) for x in boxes])).sum(),
}


@pytest.mark.parametrize(("pairing", "shard"), [*((name, False) for name in PAIRINGS), ("zip", True)])
def test_such_a_list_has_samples_if_the_model_pairs_it_with_the_rows_and_the_first_try_leaves_no_trace(pairing, shard):
    class Net(nn.Sequential):
        calls = 0

        def forward(self, x, boxes):
            self.calls += 1
            boxes[0].add_(1)
            return PAIRINGS[pairing](super().forward(x.mul_(2)) * torch.rand(()), boxes)

    model, twin = pair(Net(nn.Linear(4, 4), nn.BatchNorm1d(4)), dims={"boxes": 0}, shard=shard)
    x, boxes = torch.randn(6, 4), [torch.randn(n, WIDTHS[i % 2]) for i, n in enumerate((3, 0, 1, 5, 4, 4))]
    losses = []
    for each, given in ((model, fresh((own(x, (2, 2, 2)), mine(boxes, (2, 2, 2))))), (twin, (x, boxes))):
        torch.manual_seed(1)
        losses.append(each(*given))
        losses[-1].backward()
    assert_same(*losses)
    assert_same(*([*each.buffers(), whole(next(each.parameters()).grad), each.calls] for each in (model, twin)))


def test_images_of_one_size_and_their_targets_with_no_other_rows():
    model, twin = pair(Detector(), dims={"images": 0, "targets": 0})
    images, targets = list(torch.randn(6, 3, 2, 3)), detection_batch(6)[1]
    assert_same(model(mine(images, (2, 2, 2)), mine(targets, (2, 2, 2))), twin(images, targets))


def test_an_error_beside_a_list_in_doubt_is_raised_and_settles_nothing():
    def function(h, other):
        assert dist.get_rank() not in failing, "a bad sample"
        return len(other)

    (model, _), x = pair(Of(function), dims={"other": 0}), torch.randn(2, 4) + dist.get_rank()
    warnings.filterwarnings("ignore", ".*takes it for the second")
    for failing in ([0, 1, 2], [1], []):
        with mock.patch.object(ranks, "_PATIENCE", 0.05 if failing == [1] else 30):
            fails = dist.get_rank() in failing
            with pytest.raises(AssertionError, match="a bad sample") if fails else nullcontext():
                assert model(x, [x[:1], x[:1, :2]]) == 2


def test_a_list_of_pillow_images():
    pillow = pytest.importorskip("PIL.Image")
    model, _ = pair(Of(lambda h, images: [image.size for image in images][-1]), dims={"other": "samples"})
    assert model(torch.randn(1, 4) + dist.get_rank(), [pillow.new("L", (1 + dist.get_rank(), 2))]) == (3, 2)


def test_results_that_may_have_an_entry_for_each_sample_warn():
    x, rows, names = torch.randn(6, 4), (2, 2, 2), ["a", str(dist.get_rank())]
    with pytest.warns(UserWarning, match="every rank gets all of it"):
        assert len(pair(Of(lambda h, _: [{"row": y} for y in h]))[0](own(x, rows), None)) == 6
    model, twin = pair(Of(lambda h, _: [y.sum() for y in h]), dims={"other": 0})
    with pytest.warns(UserWarning, match="list of scalars.*return a tuple"):
        assert_same(model(own(x, rows), names), mine(twin(x, None), rows))
    pooled, gathered = Of(lambda h, _: [h.mean(0) * i for i in range(6)]), Of(lambda h, _: [h[0]] * 6)
    gathered.layers = nn.ModuleList(nn.ReLU() for _ in range(5))
    for model in (pair(twin, dims={"other": 0})[0] for twin in (pooled, gathered)):
        forget = forgetting()
        with pytest.warns(UserWarning, match="a list as long.*for each layer"):
            model(own(x, rows), names)
        forget()
        assert len(model(own(x[:3], (1, 1, 1)), names[:1])) == len(model(own(x, rows), names)) == 6


@pytest.mark.parametrize("kind", ["settings", "views", "pairs of views"])
def test_a_list_that_is_as_long_as_the_ranks_batch_by_chance_is_left_as_it_is(kind):
    x = own(torch.randn(6, 4), (2, 2, 2))
    value = {"settings": (224, 224), "views": [x + 1, x + 2], "pairs of views": [(x + 1, x + 2), (x + 3, x + 4)]}[kind]
    model, _ = pair(Of(lambda h, other: len(other["list"])), dims={"other": 0})
    with pytest.warns(UserWarning, match="takes it for the second"):
        assert model(x, {"list": value}) == 2


def test_a_batch_may_have_settings_beside_its_samples():
    model, _ = pair(Of(lambda h, other: (len(other["names"]), len(other["size"]))), dims={"other": "samples"})
    for rows in (3, 2):
        assert model(torch.randn(rows, 4) + dist.get_rank(), {"names": ["a"] * rows, "size": (8, 8)}) == (3 * rows, 2)


def test_lists_that_cannot_be_joined_raise_on_every_rank():
    (model, _), rank = pair(Of(lambda h, other: len(other)), dims={"other": 0}), dist.get_rank()
    x = torch.randn(1, 4) + rank
    with pytest.raises(ValueError, match=r"'other' is .* on rank 0, but .* on rank 1"):
        model(x, None if rank else ["a"])
    with pytest.raises(TypeError, match="entries that rank 1 has in other: cannot pickle"):
        model(x, [threading.Lock() if rank else "a"])
    with pytest.raises(ValueError, match=r"dims=\{'other': 'samples'\}"):
        pair(model.module)[0](x, [f"{rank}.png"])
    assert model(x, [rank]) == 3


def test_a_call_leaves_no_entry_for_the_garbage_collector():
    (model, _), (images, targets) = pair(Detector(), dims={"images": 0, "targets": 0}), detection_batch(3)
    gc.disable()
    try:
        model(mine(images, (1, 1, 1)), mine(targets, (1, 1, 1)))["loss"].backward()
        image = weakref.ref(images.pop(dist.get_rank()))
        assert image() is None
    finally:
        gc.enable()


def test_in_one_process_the_same_options_change_nothing():
    twin, (images, targets) = Detector(), detection_batch(3)
    for axis in (0, "samples"):
        model = abreast.DataParallel(copy.deepcopy(twin), dims={"targets": axis}, pad={"images": 0})
        assert_same(model(images, targets), twin(images, targets))


@pytest.mark.parametrize("shard", [False, True])
def test_evaluation_on_unequal_numbers_of_batches(shard):
    model, twin = pair(nn.Sequential(nn.Linear(4, 4), nn.SyncBatchNorm(4)), shard=shard)
    plain, data = nn.Sequential(twin[0], nn.BatchNorm1d(4)), torch.randn(7, 4)
    batches = data[dist.get_rank() :: 3].split(2)
    for _ in range(2):
        model.train()(own(data, uneven()))
        plain.train()(data)
        with torch.no_grad():
            if shard:
                results = [model.eval()(x) for x in (*batches, data[:0])[:2]]
            else:
                results = [model.eval().module(x) for x in batches]
        dist.all_reduce(total := torch.cat(results).sum(0))
        assert_same(total, plain.eval()(data).sum(0))


def test_a_rank_that_is_left_alone_in_an_evaluation_is_told_the_repair():
    model, _ = pair(nn.Linear(4, 4))
    with (
        mock.patch.object(_torch, "all_gather_single", side_effect=RuntimeError("timed out")),
        mock.patch.multiple(World, _cause=lambda *_: "", report_error=mock.DEFAULT),
        pytest.raises(RuntimeError, match=r"unequal numbers of batches, call the wrapper's \.module"),
        torch.no_grad(),
    ):
        model(torch.ones(2, 4))


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("empty", [False, True])
def test_sync_batch_norm_has_the_statistics_of_the_joined_batch(reentrant, empty):
    class Net(nn.Sequential):
        def forward(self, x):
            hidden = self[0](x)
            hidden = self[1](hidden) if reentrant is None else checkpoint(self[1], hidden, use_reentrant=reentrant)
            return probe(self[2](abreast.gather(hidden).tanh()))

    twin, x = Net(nn.Conv1d(2, 4, 1), nn.BatchNorm1d(4), nn.BatchNorm1d(4, momentum=None)), torch.randn(7, 2, 3)
    model = abreast.DataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(twin)), batch="local")
    model(own(x, uneven(7, empty))).backward()
    twin(x).backward()
    assert_same_state(model, twin)
    assert type(model.module[1]) is nn.SyncBatchNorm and "forward" not in vars(model.module[1])
    with pytest.raises(ValueError, match="expected input tensor to be on GPU"):  # Outside a call it is torch's own.
        model.module[1](torch.ones(2, 4))


@pytest.mark.parametrize("batch", ["whole", "local"])
def test_sync_batch_norm_with_a_group_of_its_own_and_in_stages(batch):
    twin, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)), torch.randn(9, 4)
    synced = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(twin), dist.new_subgroups(1)[0])
    with pytest.warns(UserWarning, match="'1' has a group of 1 ranks"):
        model = abreast.DataParallel(abreast.ModelParallel(synced, devices=["cpu", "cpu"]), batch=batch)
    part = (lambda y: y) if batch == "whole" else (lambda y: own(y, (3, 3, 3)))
    assert_same(model(part(x)), part(twin(x)))
    assert_same(model.state_dict(), twin.state_dict())
