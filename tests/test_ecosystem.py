"""The wrappers inside other libraries' loops and formats, each against the plain model in the same place."""

import contextlib
import copy

import lightning
import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader

import abreast

import simdevices
from helpers.members import mlp
from helpers.twins import assert_same, assert_spread, sim

pytestmark = pytest.mark.usefixtures("float64")


class Loop(nn.ModuleList):
    def forward(self, x):
        return torch.stack([member(x) for member in self])


def wrapped_and_plain(kind):
    if kind == "Ensemble":
        members = Loop(mlp(4, 8, 2) for _ in range(3))
        return abreast.Ensemble(copy.deepcopy(members)), members
    plain = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2))
    if kind == "DataParallel":
        return abreast.DataParallel(copy.deepcopy(plain), sim(3), output_device="cpu", shard=True), plain
    return abreast.ModelParallel(copy.deepcopy(plain), {"": "sim:0", "3": "sim:1"}), plain


wrappers = pytest.mark.parametrize("kind", ["DataParallel", "Ensemble", "ModelParallel"])


class Regression(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model, self.losses = model, []

    def training_step(self, x):
        loss = (self.model(x) - x[:, :2]).square().mean()
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


class Simulated(lightning.pytorch.accelerators.CPUAccelerator):
    """Lightning's own accelerator for GPUs, in effect."""

    def setup_device(self, device):
        pass


@wrappers
@pytest.mark.filterwarnings("ignore::lightning.pytorch.utilities.warnings.PossibleUserWarning", "ignore::FutureWarning")
def test_lightning(kind, tmp_path):
    (model, plain), data = wrapped_and_plain(kind), DataLoader(torch.randn(21, 4), batch_size=7)
    if kind == "DataParallel":
        model.output_device = torch.device("sim:0")
    ours, theirs = Regression(model), Regression(plain)
    with simdevices.record() as trace:
        for module in (theirs, ours):
            strategy = lightning.pytorch.strategies.SingleDeviceStrategy("sim:0", Simulated())
            quiet = dict(
                logger=False, enable_progress_bar=False, enable_model_summary=False, enable_checkpointing=False
            )
            trainer = lightning.Trainer(strategy=strategy, max_epochs=2, gradient_clip_val=10.0, **quiet)
            mixes = kind == "Ensemble" and module is ours  # One norm covers all members.
            with pytest.warns(UserWarning, match="gradient_clip_val") if mixes else contextlib.nullcontext():
                trainer.fit(module, data)
    assert ours.losses == pytest.approx(theirs.losses, abs=1e-9) and len(ours.losses) == 6
    assert (trace.flops["sim:1"] > 0) == (kind != "Ensemble")
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    again = Regression.load_from_checkpoint(tmp_path / "last.ckpt", "cpu", model=wrapped_and_plain(kind)[0])
    assert_same(again.state_dict(), ours.state_dict(), tolerance=0)


@wrappers
@pytest.mark.parametrize("form", ["torch", "safetensors"])
def test_saving_and_loading(kind, form, tmp_path):
    (model, plain), (fresh, _), path = wrapped_and_plain(kind), wrapped_and_plain(kind), tmp_path / "weights"
    if form == "torch":
        torch.save(model.state_dict(), path)
        state = torch.load(path, weights_only=True)
    else:
        safetensors.torch.save_file(model.state_dict(), path)
        state = safetensors.torch.load_file(path)
    devices = [p.device for p in fresh.parameters()]
    fresh.load_state_dict(state)
    x = torch.randn(7, 4)
    assert_same(fresh(x), plain(x))
    assert [p.device for p in fresh.parameters()] == devices
    if kind != "Ensemble":
        assert state.keys() == plain.state_dict().keys()


@wrappers
def test_the_profiler_shows_the_wrapper(kind):
    model, _ = wrapped_and_plain(kind)
    with torch.autograd.profiler.profile() as profile:
        model(torch.randn(7, 4))
    assert [event.name for event in profile.function_events].count(f"abreast.{kind}") == 1


def gpt2():
    sizes = dict(
        vocab_size=40, n_embd=16, n_layer=2, n_head=2, n_positions=32, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0
    )
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, pad_token_id=0, bos_token_id=1, eos_token_id=2)
    )


def spread(kind, model, devices, second="transformer.h.1"):
    if kind == "DataParallel":
        return abreast.DataParallel(model, devices)
    return abreast.ModelParallel(model, {"": devices[0], second: devices[1]})


spreaders = pytest.mark.parametrize("kind", ["DataParallel", "ModelParallel"])


@spreaders
def test_peft_trains_generates_and_saves(kind, tmp_path):
    base = gpt2()
    settings = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    plain = peft.get_peft_model(copy.deepcopy(base), settings)
    model = spread(kind, copy.deepcopy(plain), sim(2), "base_model.model.transformer.h.1")
    tokens = torch.randint(3, 40, (6, 5))
    with simdevices.record() as trace:
        for each in (model, plain):
            optimizer = torch.optim.SGD([p for p in each.parameters() if p.requires_grad], 1.0)
            for _ in range(3):
                optimizer.zero_grad()
                each(input_ids=tokens, labels=tokens).loss.backward()
                optimizer.step()
    assert_spread(trace, sim(2), 1.1 if kind == "DataParallel" else 1.5)
    assert_same(model.state_dict(), plain.state_dict(), 1e-6)  # The loss is taken in float32.
    prompt = dict(input_ids=tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=4)
    assert_same(model.eval().generate(**prompt), plain.eval().generate(**prompt))
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    loaded = peft.PeftModel.from_pretrained(base, tmp_path, torch_device="cpu")
    assert_same(loaded(tokens).logits, plain(tokens).logits, 1e-6)


class ParallelTrainer(transformers.Trainer):
    """The recipe that the manual of release 0.1.0 gave."""

    def __init__(self, parallel, *args, **kwargs):
        self.parallel = parallel
        parallel.module.hf_device_map = {"first": 0, "second": 1}
        super().__init__(parallel.module, *args, **kwargs)

    def compute_loss(self, model, *args, **kwargs):
        return super().compute_loss(self.parallel, *args, **kwargs)


@spreaders
@pytest.mark.parametrize("trainer", [ParallelTrainer, transformers.Trainer])
def test_the_transformers_trainer(kind, trainer, tmp_path):
    plain, calls = gpt2(), []
    model = spread(kind, copy.deepcopy(plain), ["cpu", "cpu"])  # Its Accelerator does not know the simulated devices.
    model.register_forward_hook(lambda *_: calls.append(None))
    data = [dict(input_ids=x, labels=x.masked_fill(x < 15, -100), note="unused") for x in torch.randint(40, (20, 6))]
    settings = dict(per_device_train_batch_size=5, gradient_accumulation_steps=2, max_steps=3, learning_rate=0.01)
    settings |= dict(logging_steps=1, use_cpu=True, disable_tqdm=True, save_strategy="no")
    if trainer is transformers.Trainer:
        settings["label_names"] = ["labels"]
    curves, predictions = [], []
    for make, each in ((transformers.Trainer, plain), (trainer, model)):
        run = make(each, transformers.TrainingArguments(tmp_path, **settings), train_dataset=data, eval_dataset=data)
        run.train()
        curves.append([log["loss"] for log in run.state.log_history[:3]] + [run.evaluate()["eval_loss"]])
        predictions.append(run.predict(data[:3]).predictions)
    assert curves[1] == pytest.approx(curves[0], abs=1e-4) and len(calls) == 6 + 3 + 1
    assert_same(*predictions, 1e-4)
    run.save_model(tmp_path) if trainer is ParallelTrainer else model.save_pretrained(tmp_path)
    assert_same(transformers.GPT2LMHeadModel.from_pretrained(tmp_path).state_dict(), model.state_dict(), tolerance=0)


@spreaders
def test_peft_applied_to_the_wrapper_keeps_the_layers_that_it_replaces(kind):
    plain, tokens = gpt2().eval(), torch.randint(3, 40, (6, 5))
    settings = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    model = peft.get_peft_model(spread(kind, copy.deepcopy(plain), ["cpu", "cpu"]), settings).eval()
    prompt = dict(input_ids=tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=4)
    assert_same(model.generate(**prompt), plain.generate(**prompt))
