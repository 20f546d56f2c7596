"""Scripts as they are written for DistributedDataParallel, against one process on the joined batches.

Each takes the function that wraps its model, and its rank and world size. With a world of one it is its own twin.
"""

import copy
from contextlib import nullcontext
from functools import partial
from itertools import chain, islice, repeat

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms import Join
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import abreast

from helpers.ranks import own
from helpers.twins import assert_same

pytestmark = pytest.mark.ranks(2)
wrap = partial(abreast.DataParallel, device_ids=["cpu"], output_device="cpu", batch="local")


class Plain(nn.Module):
    no_sync = staticmethod(nullcontext)

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, *args, **kwargs):
        return self.module(*args, **kwargs)


def total(values, world):
    values = torch.tensor(values, dtype=torch.float64)
    if world > 1:
        dist.all_reduce(values)
    return values


def loader(data, rank, world, **options):
    return DataLoader(data, 4 // world, sampler=DistributedSampler(data, world, rank), **options)


def compare(script, wrapper, *args, tolerance=1e-9):
    results = []
    for given in ((wrapper, dist.get_rank(), 2), (Plain, 0, 1)):
        torch.manual_seed(0)
        results.append(script(*given, *args))
    assert_same(*results, tolerance)


class Classifier(nn.Sequential):
    def __init__(self):
        super().__init__(
            nn.Conv2d(3, 4, 3, bias=False),
            nn.BatchNorm2d(4),
            nn.ReLU(True),
            nn.Flatten(),
            nn.Linear(16, 5),
        )
        self.register_parameter("unused", nn.Parameter(torch.ones(2)))


def images(wrapper, rank, world, folder):
    data, net = TensorDataset(torch.randn(16, 3, 4, 4), torch.randint(5, (16,))), Classifier()
    model = wrapper(nn.SyncBatchNorm.convert_sync_batchnorm(net) if world > 1 else net)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.01)
    scaler, batches, seen = torch.amp.GradScaler("cpu", growth_interval=2), loader(data, rank, world), []
    for epoch in range(2):
        batches.sampler.set_epoch(epoch)
        model.train()
        for step, (x, labels) in enumerate(batches):
            with nullcontext() if step % 2 else model.no_sync():
                loss = F.cross_entropy(scores := model(x), labels)
                overflows = (epoch, step) == (0, 2) and rank == 0
                scaler.scale(loss * (torch.inf if overflows else 0.5)).backward()
            seen.append(total([loss.item() / world, (scores.argmax(1) == labels).sum()], world))
            if step % 2:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
        with torch.inference_mode():
            model.eval()
            seen.append(total([sum(model(x).sum() for x, _ in batches)], world))
            seen.append(total([model.module(data.tensors[0]).sum() if rank == 0 else 0], world))
        file = folder / f"{world} {epoch} {dist.get_rank() * (world == 1)}"
        if rank == 0:
            torch.save({f"module.{name}": x for name, x in model.module.state_dict().items()}, file)
        dist.barrier()
        model.load_state_dict(torch.load(file))
    return seen, scaler.get_scale(), model.module.state_dict()


def test_an_image_classifier(tmp_path):
    compare(images, partial(wrap, find_unused_parameters=True, broadcast_buffers=False), tmp_path)


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(11, 12), nn.Linear(12, 11, bias=False)
        self.layer = nn.TransformerEncoderLayer(12, 2, 16, dropout=0, batch_first=True)
        self.head.weight = self.embedding.weight

    def forward(self, input_ids, labels):
        future = torch.ones(2 * input_ids.shape[1:], dtype=torch.bool).triu(1)
        logits = self.head(self.layer(self.embedding(input_ids), future, input_ids == 0))
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def language(wrapper, rank, world):
    def collate(rows):
        return dict(input_ids=pad_sequence(rows, True), labels=pad_sequence(rows, True, -100))

    data, model = [torch.randint(1, 11, (2 + i % 7,)) for i in range(10)], wrapper(Language())
    optimizer, losses = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3), []
    for step, batch in enumerate(loader(data, rank, world, collate_fn=collate)):
        model.require_backward_grad_sync = step > 0
        losses.append(model(**batch))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():  # The ranks have unequal numbers of batches.
        scores = [model.eval().module(**collate([row])) for row in data[:5][rank::world]]
    return losses, total([sum(scores), len(scores)], world), model.module.state_dict()


def test_a_padded_language_model():
    compare(language, partial(wrap, pad={"input_ids": 0, "labels": -100}, static_graph=True))


class Finder(nn.Linear):
    def forward(self, images, targets, names):
        boxes = super().forward(torch.stack([image.mean((1, 2)) for image in images]))
        wanted = torch.cat([target["boxes"] * int(name[0]) for target, name in zip(targets, names, strict=True)])
        owners = torch.cat([torch.full_like(target["labels"], i) for i, target in enumerate(targets)])
        return {"boxes": F.l1_loss(boxes[owners], wanted), "size": boxes.square().mean()}


def detection(wrapper, rank, world):
    def sample(i):
        target = dict(boxes=torch.rand(i % 3, 4), labels=torch.ones(i % 3, dtype=torch.long), image_id=i)
        return torch.rand(3, 2 + i, 5 - i % 2), target, f"{i}.jpg"

    data, model, seen = list(map(sample, range(8))), wrapper(Finder(3, 4)), []
    for batch in loader(data, rank, world, collate_fn=lambda rows: tuple(zip(*rows, strict=True))):
        sum((losses := model(*batch)).values()).backward()
        seen.append(total([loss.item() / world for loss in losses.values()], world))
    return seen, [p.grad for p in model.parameters()]


def test_a_detector():
    compare(detection, partial(wrap, dims=dict(images=0, targets=0, names=0)))


def test_join_gives_a_repair_that_works():
    twin, batches = nn.Linear(4, 2), torch.randn(4, 3, 4)
    model = wrap(copy.deepcopy(twin), gather=False)
    for join in (lambda: model.join(), lambda: Join([model])):
        with pytest.raises(AttributeError, match=r"has no join.*empty ones, such as x\[:0\]"):
            join()
    ours = islice(chain(batches[:1] if dist.get_rank() == 0 else batches[1:], repeat(batches[0, :0])), 3)
    for each, steps in ((model, ours), (twin, [batches[:2].flatten(0, 1), *batches[2:]])):
        optimizer = torch.optim.SGD(each.parameters(), 0.1)
        for x in steps:
            each(x).square().mean().backward()
            optimizer.step()
    assert_same(model.state_dict(), twin.state_dict())


def test_other_errors_give_their_repairs():
    class Thin(nn.Linear):
        def forward(self, *args):
            return super().forward(args[0])

    model, x = wrap(Thin(4, 2), process_group=dist.group.WORLD), own(torch.randn(4, 4), (2, 2))
    with pytest.raises(ValueError, match=r"'args\[1\]' is 0 on rank 0.*a number is never joined"):
        model(x, dist.get_rank())
    with pytest.raises(ValueError, match=r"'args\[1\]' is a torch.float64 tensor.*pad=\{'args': 0\}"):
        model(x, x[:, dist.get_rank() :])
    with pytest.raises(TypeError, match=r"'process_group'\. It runs on all ranks"):
        wrap(Thin(4, 2), process_group=object())
    with pytest.raises(TypeError, match="unexpected keyword argument 'shards'"):
        wrap(Thin(4, 2), shards=True)
