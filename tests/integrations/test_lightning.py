"""The shipped Strategy on several devices and ranks, against Lightning on one device with the joined batch."""

import os
import random
import sys
import warnings
from contextlib import nullcontext

import lightning
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.callbacks import BasePredictionWriter, ModelCheckpoint
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler, default_collate

import abreast
from abreast.integrations.lightning import Strategy

from helpers.around import whole
from helpers.twins import assert_same, assert_spread, sim
from helpers.users import small_llama

ADVICE = ("ignore::lightning.pytorch.utilities.warnings.PossibleUserWarning", "ignore::FutureWarning")
pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings(*ADVICE)]
sweep = pytest.mark.sweep
#: The joined batch. The last one has 1 row in training and prediction, and 3 in validation.
BATCH = 6


class Tagger(lightning.LightningModule):
    """Its BatchNorm, its loss for each token and its logs all depend on the whole batch."""

    def __init__(self, wrap=lambda network: network):
        super().__init__()
        self.embedding = nn.Embedding(20, 8)
        self.network = wrap(nn.Sequential(nn.Conv1d(8, 8, 1, bias=False), nn.BatchNorm1d(8), nn.Conv1d(8, 3, 1)))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3, ignore_index=-100)
        self.history, self.kept = [], []

    def forward(self, tokens):
        return self.network(self.embedding(tokens).transpose(1, 2))

    def training_step(self, batch):
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        self.history.append(loss.item())
        return loss

    def validation_step(self, batch):
        scores, tags = self(batch[0]), batch[1]
        self.accuracy(scores, tags)
        self.log("accuracy", self.accuracy)
        self.log("mean", F.cross_entropy(scores, tags), sync_dist=True)
        self.log("tokens", (tags >= 0).sum().double(), reduce_fx="sum", sync_dist=True)
        self.kept.append(scores[:, 0, 0])

    def on_validation_epoch_end(self):
        self.history += self.all_gather(torch.cat(self.kept)).flatten().tolist()
        self.kept.clear()

    def test_step(self, batch):
        self.log("test", F.cross_entropy(self(batch[0]), batch[1]), sync_dist=True)

    def predict_step(self, batch):
        return self(batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.03, eps=1e-3)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


class Manual(Tagger):
    """Steps twice inside each training step, as a GAN does."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        for _ in range(2):
            self.optimizers().zero_grad()
            self.manual_backward(super().training_step(batch))
            self.clip_gradients(self.optimizers(), 0.1)
            self.optimizers().step()


class Writer(BasePredictionWriter):
    def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
        self.indices = batch_indices


def collate(rows):
    return pad_sequence(rows, True), pad_sequence([row % 3 for row in rows], True, -100)


def loader(count, batch, **options):
    seeded = dict(generator=torch.Generator().manual_seed(count))
    rows = [torch.randint(1, 20, (length,), **seeded) for length in torch.randint(2, 9, (count,), **seeded)]
    return DataLoader(rows, batch, collate_fn=collate, **options)


class Simulated(lightning.pytorch.accelerators.CPUAccelerator):
    def setup_device(self, device):
        pass


def on(devices, **options):
    return dict(strategy=Strategy(Simulated(), list(map(torch.device, devices)), **options))


def trainer_with(**settings):
    quiet = dict(logger=False, enable_progress_bar=False, enable_model_summary=False)
    return lightning.Trainer(**quiet | dict(enable_checkpointing="callbacks" in settings) | settings)


def outcome(make, folder, settings, batch=BATCH, resume=None):
    """All that a user sees of a run."""
    torch.manual_seed(0)
    module, writer = make(), Writer("epoch")
    if module.automatic_optimization:
        settings = dict(accumulate_grad_batches=3, gradient_clip_val=0.1) | settings
    callbacks = [ModelCheckpoint(folder, "{epoch}", save_top_k=-1), writer]
    trainer = trainer_with(max_epochs=2, callbacks=callbacks, **settings)
    shuffled = dict(shuffle=True, generator=torch.Generator().manual_seed(0) if resume else None)
    trainer.fit(module, loader(19, batch, **shuffled), loader(9, batch), ckpt_path=resume)
    weights = {name: whole(x) for name, x in module.state_dict().items()}
    found = dict(logs=dict(trainer.callback_metrics), history=module.history, weights=weights)
    found["test"] = trainer.test(module, loader(8, batch), verbose=False)
    return found | dict(predicted=trainer.predict(module, loader(7, batch)), indices=writer.indices)


def outcomes(make, folder, settings, batch=BATCH):
    """A whole run, and one that resumes from its first epoch."""
    first = outcome(make, folder / "first", settings(), batch)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The dirpath has changed")
        return first, outcome(make, folder / "again", settings(), batch, folder / "first/epoch=0.ckpt")


def stock(make, folder):
    return outcomes(make, folder / "stock", lambda: dict(accelerator="cpu"))


@pytest.mark.parametrize("make", [Tagger, pytest.param(Manual, marks=sweep)])
def test_one_process(make, tmp_path):
    import simdevices

    with simdevices.record() as trace:
        assert_same(outcomes(make, tmp_path, lambda: on(sim(2))), stock(make, tmp_path), 1e-7)
    assert_spread(trace, sim(2), 1.3)


@sweep
@pytest.mark.parametrize(
    "wrap",
    [
        lambda network: abreast.DataParallel(network, sim(3), shard=True),
        lambda network: abreast.ModelParallel(network, {"": "sim:0", "2": "sim:1"}),
    ],
    ids=["sharded", "placed"],
)
def test_a_module_that_has_wrapped_its_own_network(wrap, tmp_path):
    import simdevices

    with simdevices.record() as trace:
        found = outcomes(lambda: Tagger(wrap), tmp_path, lambda: on(sim(1)))
    assert_same(found, stock(Tagger, tmp_path), 1e-7)
    assert trace.flops["sim:1"] > 0


def as_a_rank():
    warnings.filterwarnings("ignore", category=lightning.pytorch.utilities.warnings.PossibleUserWarning)
    warnings.filterwarnings("ignore", category=FutureWarning)
    os.environ["WORLD_SIZE"] = "2"  # Each run of Lightning deletes it.


ON_RANKS = {
    "padded by the collator": (Tagger, {}),
    "padded by the wrapper": (Tagger, dict(pad={0: 0, 1: -100})),
    "whole": (Tagger, dict(batch="whole")),
    "manual": (Manual, {}),
    "wrapped": (lambda: Tagger(lambda network: abreast.DataParallel(network, batch="local")), {}),
}


def compare_on_a_rank(name, folder):
    as_a_rank()
    make, options = ON_RANKS[name]

    def settings():
        return dict(strategy=Strategy(**options), devices=2, sync_batchnorm=True)

    with abreast.explain() as report:
        found = outcomes(make, folder, settings, BATCH // 2)
    assert_same(found, torch.load(folder / "wanted", weights_only=False), 1e-7)
    assert any(each.operator == "collate_fn" for each in report.fallbacks) == (not options)


@pytest.mark.parametrize("name", [pytest.param(x, marks=() if "by the wrapper" in x else sweep) for x in ON_RANKS])
def test_two_ranks(name, two_ranks, tmp_path):
    torch.save(stock(Manual if name == "manual" else Tagger, tmp_path), tmp_path / "wanted")
    two_ranks(compare_on_a_rank, name=name, folder=tmp_path)


class Listed(Tagger):
    """Its optimizer works on lists, as on a GPU."""

    def configure_optimizers(self):
        (optimizer,), schedulers = super().configure_optimizers()
        optimizer.param_groups[0]["foreach"] = True
        return [optimizer], schedulers

    def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
        nn.utils.clip_grad_norm_(self.parameters(), gradient_clip_val, foreach=True)


def sharded(network):
    return abreast.DataParallel(network, shard=True)


def all_sharded():
    module = Tagger(sharded)
    module.embedding = sharded(module.embedding)
    return module


def placed(network, *, cut=False, **options):
    rank = torch.distributed.get_rank()
    more = dict(cuts={"0.weight": [rank, rank + 2]}, recompute=["2"]) if cut else {}
    return abreast.ModelParallel(network, abreast.Plan({"": rank, "2": rank + 2}, **more), **options)


LARGE = {
    "sharded": lambda: Tagger(sharded),
    "sharded, with lists": lambda: Listed(sharded),
    "sharded twice": all_sharded,
    "placed": lambda: Tagger(placed),
    "placed and wrapped": lambda: Tagger(lambda network: abreast.DataParallel(placed(network, microbatches=2))),
    "cut": lambda: Tagger(lambda network: placed(network, cut=True)),
    "planned": lambda: Tagger(abreast.ModelParallel),
}


def large_model_on_a_rank(name, folder):
    as_a_rank()
    settings = (lambda: dict(strategy=Strategy(), devices=2)) if "sharded" in name else (lambda: on(sim(2)))
    with nullcontext() if "sharded" in name else sys.modules["simdevices"].record() as trace:
        found = outcomes(LARGE[name], folder, settings, BATCH // 2)
    assert_same(found, torch.load(folder / "wanted", weights_only=False), 1e-7)
    ours, theirs = (torch.load(folder / f"{each}first/epoch=0.ckpt") for each in ("", "stock/"))
    assert_same(*((x["state_dict"], x["optimizer_states"][0]["state"]) for x in (ours, theirs)), 1e-7)
    if trace is not None:
        used = {int(device[-1]) for device, flops in trace.flops.items() if flops and device != "cpu"}
        assert len(used) > 1 and {index % 2 for index in used} == {torch.distributed.get_rank()}


@sweep
@pytest.mark.parametrize("name", LARGE)
def test_a_large_model_on_two_ranks(name, two_ranks, two_ranks_with_devices, tmp_path):
    torch.save(stock(Tagger, tmp_path), tmp_path / "wanted")
    (two_ranks if "sharded" in name else two_ranks_with_devices)(large_model_on_a_rank, name=name, folder=tmp_path)


def refusals_on_a_rank():
    as_a_rank()
    rank, two = torch.distributed.get_rank(), Tagger(abreast.ModelParallel)
    two.embedding = abreast.ModelParallel(two.embedding)
    elsewhere = Tagger(lambda network: abreast.ModelParallel(network, devices=[4 + rank, 6 + rank]))
    for module, advice in ((elsewhere, f"Make sim:{rank} the first"), (two, "Give it a plan")):
        with pytest.raises(ValueError, match=advice):
            trainer_with(max_epochs=1, **on(sim(2))).fit(module, loader(8, 2))


@sweep
def test_stages_that_are_refused_on_two_ranks(two_ranks_with_devices):
    two_ranks_with_devices(refusals_on_a_rank)


class Writes(lightning.LightningModule):
    def __init__(self, wrap):
        super().__init__()
        self.network = wrap(small_llama())

    def predict_step(self, tokens):
        return self.network.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=3, pad_token_id=0)


def generated(batch, wrap=lambda network: network, **settings):
    torch.manual_seed(0)
    prompts = DataLoader(torch.arange(3, 24).view(7, 3), batch)
    return trainer_with(accelerator="cpu", **settings).predict(Writes(wrap), prompts)


def generation_on_a_rank(wanted):
    for more in ({}, dict(wrap=sharded)):
        as_a_rank()
        assert [x.tolist() for x in generated(BATCH // 2, strategy=Strategy(), devices=2, **more)] == wanted


@sweep
def test_generation(two_ranks):
    wanted = generated(BATCH)
    assert_same(generated(BATCH, strategy=Strategy(), devices=2), wanted)
    two_ranks(generation_on_a_rank, wanted=[x.tolist() for x in wanted])


def in_bfloat16(batch, **settings):
    """The losses of an epoch."""
    torch.set_default_dtype(torch.float32)
    torch.manual_seed(0)
    module, dtypes = Tagger(), set()
    module.network.register_forward_hook(lambda _, __, y: dtypes.add(y.dtype))
    trainer = trainer_with(max_epochs=1, precision="bf16-mixed", accelerator="cpu", limit_val_batches=0, **settings)
    trainer.fit(module, loader(15, batch))
    assert dtypes == {torch.bfloat16}
    return module.history


def mixed_precision_on_a_rank(wanted):
    as_a_rank()
    assert in_bfloat16(BATCH // 2, strategy=Strategy(), devices=2) == pytest.approx(wanted, rel=2**-7)


@sweep
def test_mixed_precision(two_ranks):
    wanted = in_bfloat16(BATCH)
    assert in_bfloat16(BATCH, strategy=Strategy(), devices=2) == pytest.approx(wanted, rel=2**-7)
    two_ranks(mixed_precision_on_a_rank, wanted=wanted)


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = nn.Parameter(torch.ones(())), []

    def training_step(self, batch):
        self.seen.append({key: x.tolist() if isinstance(x, torch.Tensor) else x for key, x in batch.items()})
        return (batch["x"] * self.weight).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def samples_on_a_rank():
    as_a_rank()
    rank, rows = torch.distributed.get_rank(), [dict(x=float(i)) for i in range(9)]

    def seen(data, divided=True, **options):
        trainer = trainer_with(max_epochs=1, strategy=Strategy(**options), devices=2, use_distributed_sampler=divided)
        trainer.fit(module := Recorder(), data)
        return module.seen

    torch.manual_seed(rank)
    assert sorted(x for batch in seen(DataLoader(rows, 2, shuffle=True)) for x in batch["x"]) == list(range(9))
    counted = DataLoader(rows[:4], 2, collate_fn=lambda part: default_collate(part) | dict(count=len(part)))
    assert seen(counted) == [dict(x=[0, 1, 2, 3], count=4)]
    named = DataLoader([dict(x=float(i), name=f"{i}.png") for i in range(5)], 2)
    for options in ({}, dict(dims={"name": 0})):
        assert [batch["name"] for batch in seen(named, **options)] == [[f"{i}.png" for i in range(4)], ["4.png"]]
    assert seen(DataLoader(rows[:4], 2, sampler=DistributedSampler(rows[:4], shuffle=False))) == [dict(x=[0, 2, 1, 3])]
    own = [dict(x=torch.tensor([10.0 * rank + step])) for step in range(1 + 2 * rank)]
    for uneven in (DataLoader(own, None), (batch for batch in own)):
        assert [batch["x"] for batch in seen(uneven, False)] == [[0, 10], [11], [12]]
    totals = Recorder()
    totals.on_train_epoch_end = lambda: totals.all_gather(torch.tensor(totals.seen[0]["x"]).sum())
    with pytest.warns(UserWarning, match="counts that once for each rank"):
        trainer_with(max_epochs=1, strategy=Strategy(), devices=2).fit(totals, DataLoader(rows, 2))
    with pytest.raises(TypeError, match="Give the loader a DistributedSampler"):
        seen(type("Stateful", (DataLoader,), dict(state_dict=dict))(rows))
    with pytest.raises(ValueError, match="the same sampler"):
        seen(DataLoader(rows, 2, sampler=range(rank, 8, 2)))


@sweep
def test_each_sample_is_in_one_batch_on_two_ranks(two_ranks):
    two_ranks(samples_on_a_rank)


def centred(rows):
    x = torch.tensor(rows)
    return dict(x=x - x.mean())


def mixed_at_times(rows):
    x, draw = torch.tensor(rows), random.random()  # The first draw is 0.84, and the second 0.76.
    return dict(x=x if draw > 0.8 else x * draw + x.roll(1) * (1 - draw))


def with_views(rows):
    x = torch.tensor(rows)
    return dict(x=x, views=[x + 10, x + 20], count=len(rows))


def counted_rows(rows):
    return dict(x=torch.tensor(rows), count=len(rows))


class Visited(list):
    """A data set that opens its file at the first read must not be read outside the workers."""

    was_read = False

    def __getitem__(self, index):
        self.was_read = True
        return super().__getitem__(index)


def collated(collator, batch, **settings):
    class Sums(Recorder):
        def training_step(self, batch):
            return super().training_step(dict(x=batch["x"] + sum(batch.get("views", ()))))

    random.seed(0)
    data = DataLoader([float(i * i) for i in range(14)], batch, collate_fn=collator)
    trainer_with(max_epochs=1, accelerator="cpu", **settings).fit(module := Sums(), data)
    return module.seen


def collators_on_a_rank(wanted):
    as_a_rank()
    for collator, batches in zip((centred, mixed_at_times, with_views), wanted, strict=True):
        assert collated(collator, 3, strategy=Strategy(dims={"views": 0}), devices=2) == batches
    warnings.filterwarnings("ignore", module="torch.utils.data")  # It advises on the number of workers.
    data = Visited([0.0, 1.0, 2.0, 3.0])
    data = DataLoader(data, 2, collate_fn=counted_rows, num_workers=1, multiprocessing_context="fork")
    trainer_with(max_epochs=1, strategy=Strategy(), devices=2).fit(module := Recorder(), data)
    assert module.seen == [dict(x=[0, 1, 2, 3], count=4)] and not data.dataset.was_read


@sweep
def test_a_collator_sees_the_joined_batch_if_that_matters(two_ranks):
    two_ranks(collators_on_a_rank, wanted=[collated(each, 6) for each in (centred, mixed_at_times, with_views)])


def in_float16(batch, make=Tagger, **settings):
    """The scale after each step, which overflows at first, and the losses."""
    torch.set_default_dtype(torch.float32)
    torch.manual_seed(0)
    module, scaler, scales = make(), torch.amp.GradScaler("cpu", 2.0**36, backoff_factor=2.0**-13), []
    module.on_train_batch_end = lambda *_: scales.append(scaler.get_scale())
    plugin = lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)
    settings |= dict(max_epochs=1, plugins=plugin, accelerator="cpu", limit_val_batches=0, gradient_clip_val=0.1)
    trainer_with(**settings).fit(module, loader(30, batch))
    assert scales == [2**23, *[2**10] * 4]
    return module.history


def float16_on_a_rank(wanted):
    as_a_rank()
    for make in (Tagger, LARGE["sharded"]):
        assert in_float16(BATCH // 2, make, strategy=Strategy(), devices=2) == pytest.approx(wanted, rel=2**-10)


@sweep
@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
def test_float16_with_a_scaler(two_ranks):
    wanted = in_float16(BATCH)
    assert in_float16(BATCH, strategy=Strategy(), devices=2) == pytest.approx(wanted, rel=2**-10)
    two_ranks(float16_on_a_rank, wanted=wanted)


def test_what_is_refused():
    class Fetching(Recorder):
        def training_step(self, dataloader_iter):
            return super().training_step(next(dataloader_iter)[0])

    with pytest.raises(ValueError, match="torchrun"):
        Strategy(start_method="spawn")
    with pytest.raises(ValueError, match="num_nodes=2"):
        trainer_with(strategy=Strategy(), num_nodes=2)
    with pytest.raises(TypeError, match=r"Take \(batch, batch_idx\)"), pytest.warns(UserWarning, match="experimental"):
        trainer_with(max_epochs=1, strategy=Strategy(), devices=2).fit(Fetching(), DataLoader([dict(x=1.0)]))
