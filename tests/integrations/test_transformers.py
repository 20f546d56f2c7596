"""The shipped Trainers on several devices and ranks, each against the stock one on one device with the joined batch."""

import dataclasses
import warnings
from unittest import mock

import numpy as np
import peft
import pytest
import tokenizers
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import abreast
from abreast.integrations.transformers import Seq2SeqTrainer, Trainer

from helpers.around import whole
from helpers.twins import assert_same, assert_spread, sim

pytestmark = pytest.mark.usefixtures("float64")
sweep = pytest.mark.sweep
TOKENS = dict(vocab_size=20, pad_token_id=0, bos_token_id=1, eos_token_id=2)
#: The joined batch. The last one has 1 row in training, and 1 or 3 in evaluation and prediction.
BATCH = 6
TOLERANCE = 1e-5  # The library takes its losses in float32.


def gpt2():
    sizes = dict(n_embd=8, n_layer=2, n_head=2, n_positions=16, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**TOKENS, **sizes))


def bert():
    sizes = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8, num_labels=3)
    config = transformers.BertConfig(**TOKENS, **sizes, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    return transformers.BertForSequenceClassification(config)


def t5():
    sizes = dict(d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, dropout_rate=0, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**TOKENS, **sizes))


def lora(base=gpt2, task="CAUSAL_LM", target="c_attn"):
    settings = peft.LoraConfig(task_type=task, r=2, target_modules=[target], fan_in_fan_out=base is gpt2)
    return peft.get_peft_model(base(), settings)


def tokenizer(side="right"):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(20)}, unk_token="3"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", padding_side=side)


def samples(model, count, seed):
    """Sequences of unequal lengths, with unequal numbers of labels."""
    draw = np.random.default_rng(seed).integers
    rows = [draw(3, 20, draw(3, 10)).tolist() for _ in range(count)]
    if model is bert:
        return [dict(input_ids=row, labels=row[0] % 3) for row in rows]
    if model is t5:
        return [dict(input_ids=row, labels=row[: draw(1, 6)]) for row in rows]
    return [dict(input_ids=row, labels=[x if x > 9 else -100 for x in row[:-1]] + row[-1:], id="x") for row in rows]


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def pad_left(rows):
    def padded(name, value):
        return pad_sequence([torch.tensor(row[name]) for row in rows], True, value, padding_side="left")

    ids = padded("input_ids", 1)
    return dict(input_ids=ids, attention_mask=(ids != 1).long(), labels=padded("labels", -100))


def shuffle_labels(rows):
    """Each row depends on the others, and on a draw."""
    ids = torch.tensor([row["input_ids"][:3] for row in rows])
    return dict(input_ids=ids, labels=ids[torch.randperm(len(rows))])


def summed_loss(outputs, labels, num_items_in_batch):
    return F.cross_entropy(outputs.logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="sum") / num_items_in_batch


class WeightedClasses:
    """The mean of the ranks' losses is not the joined batch's."""

    loss_is_scaled_for_ga = False

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        loss = F.cross_entropy(outputs.logits, labels, torch.tensor([1.0, 5.0, 0.2], device=labels.device))
        return (loss, outputs) if return_outputs else loss


def checksums(prediction):
    """Metrics that depend on every row, and on the rows' order."""
    found = dict(predictions=prediction.predictions, labels=prediction.label_ids, inputs=prediction.inputs)
    found = {name: x[0] if isinstance(x, tuple) else x for name, x in found.items() if x is not None}
    return {name: float(np.sin(np.arange(x.size)) @ x.ravel()) for name, x in found.items()}


@dataclasses.dataclass
class Case:
    model: object = gpt2
    settings: dict = dataclasses.field(default_factory=dict)
    options: dict = dataclasses.field(default_factory=dict)
    mixin: type | None = None
    data: type = list
    generates: bool = False


GENERATION = dict(predict_with_generate=True, generation_max_length=12)
CASES = {
    "tokens": Case(),
    "own collator": Case(settings=dict(include_for_metrics=["inputs"]), options=dict(data_collator=pad_left)),
    "mixed rows": Case(settings=dict(load_best_model_at_end=True), options=dict(data_collator=shuffle_labels)),
    "own loss": Case(bert, mixin=WeightedClasses),
    "loss function": Case(options=dict(compute_loss_func=summed_loss)),
    "smoothing": Case(settings=dict(label_smoothing_factor=0.1)),
    "reduced logits": Case(options=dict(preprocess_logits_for_metrics=lambda logits, _: logits.amax(-1))),
    "by length": Case(bert, dict(train_sampling_strategy="group_by_length", dataloader_drop_last=True)),
    "stream": Case(data=Stream),
    "adapter": Case(lora, dict(activation_checkpointing=True)),
    "beams": Case(t5, dict(**GENERATION, generation_num_beams=2), generates=True),
    "prompts": Case(gpt2, GENERATION, dict(data_collator=pad_left), generates=True),
}


def make(name, ours, folder, wrap=lambda model: model, batch=BATCH, **settings):
    case = CASES[name]
    torch.manual_seed(0)
    model = case.model()
    kind = [[transformers.Trainer, Trainer], [transformers.Seq2SeqTrainer, Seq2SeqTrainer]][case.generates][ours]
    kind = type("Subclass", (case.mixin, kind), {}) if case.mixin else kind
    defaults = dict(per_device_train_batch_size=batch, per_device_eval_batch_size=batch, gradient_accumulation_steps=2)
    defaults |= dict(max_steps=4, learning_rate=0.03, optim="adamw_torch", adam_epsilon=1e-3, max_grad_norm=0.5)
    defaults |= dict(logging_steps=1, save_steps=3, eval_strategy="steps", eval_steps=3, disable_tqdm=True)
    defaults |= dict(use_cpu=True, dataloader_pin_memory=False, include_num_input_tokens_seen="non_padding")
    arguments = transformers.Seq2SeqTrainingArguments if case.generates else transformers.TrainingArguments
    collator = transformers.DataCollatorWithPadding if case.model is bert else transformers.DataCollatorForSeq2Seq
    options = dict(data_collator=collator(tokenizer()), compute_metrics=checksums) | case.options
    data = dict(train_dataset=samples(case.model, 19, 0), eval_dataset=samples(case.model, 7, 1))
    data = {key: case.data(rows) for key, rows in data.items()}
    return kind(wrap(model), arguments(str(folder), **defaults | case.settings | settings), **data, **options)


def outcome(trainer, name, resume=None):
    """All that a user sees of a run."""
    case = CASES[name]
    trainer.train(resume)
    timings = ("runtime", "per_second", "flos", "train_loss", "preparation_time")
    logs = [{key: x for key, x in log.items() if not key.endswith(timings)} for log in trainer.state.log_history]
    test = samples(case.model, 9, 2)
    predicted = trainer.predict(case.data(test))
    weights = {key: whole(x) for key, x in trainer.model.state_dict().items()}
    found = dict(logs=logs, weights=weights, predicted=predicted[:2])
    if case.model is bert:
        found["unlabelled"] = trainer.predict([dict(input_ids=row["input_ids"]) for row in test]).predictions
    return found | dict(loss=predicted.metrics["test_loss"])


_expected = {}


def expected(name, folder):
    """The stock Trainer's run, and its resumed run. A stream, or a collator that draws, makes these differ."""
    if name not in _expected:
        first = again = outcome(make(name, False, folder / "stock"), name)
        if name in ("stream", "mixed rows"):
            again = outcome(make(name, False, folder / "resumed"), name, str(folder / "stock/checkpoint-3"))
        _expected[name] = first, again
    return _expected[name]


def compare(name, folder, wanted, resumes, **settings):
    trainer = make(name, True, folder / "ours", **settings)
    assert_same(outcome(trainer, name), wanted[0], TOLERANCE)
    if resumes:
        trainer.accelerator.wait_for_everyone()
        again = make(name, True, folder / "again", **settings)
        assert_same(outcome(again, name, str(folder / "ours/checkpoint-3")), wanted[1], TOLERANCE)
    return trainer


def cases(*quick):
    return pytest.mark.parametrize("name", [pytest.param(name, marks=() if name in quick else sweep) for name in CASES])


@cases("tokens")
def test_one_process(name, tmp_path):
    import simdevices

    wanted = expected(name, tmp_path)
    with simdevices.record() as trace:
        wrap = dict(wrap=lambda model: abreast.DataParallel(model, sim(2)), batch=BATCH // 2)
        compare(name, tmp_path, wanted, name == "tokens", **wrap)
    assert_spread(trace, sim(2), 1.3)


def cut_embedding(model):
    plan = abreast.Plan({"": "sim:0"}, cuts={"transformer.wte.weight": sim(2)})
    return abreast.DataParallel(abreast.ModelParallel(model, plan))


WRAPPERS = {
    "sharded": (lambda model: abreast.DataParallel(model, sim(3), shard=True), BATCH // 3),
    "split results": (lambda model: abreast.DataParallel(model, sim(3)[1:], gather=False), BATCH // 2),
    "one device twice": (lambda model: abreast.DataParallel(model, ["cpu", "cpu"]), BATCH),
    "placed": (lambda model: abreast.ModelParallel(model, {"": "sim:0", "transformer.h.1": "sim:1"}), BATCH),
    "cut": (cut_embedding, BATCH),
    "planned": (lambda model: abreast.ModelParallel(model, devices=sim(2), microbatches=2), BATCH),
}


@sweep
@pytest.mark.parametrize(
    ("kind", "name"), [*((kind, "smoothing") for kind in WRAPPERS), ("placed", "prompts"), ("planned", "prompts")]
)
def test_each_kind_of_wrapper(kind, name, tmp_path):
    wrap, batch = WRAPPERS[kind]
    trainer = compare(name, tmp_path, expected(name, tmp_path), True, wrap=wrap, batch=batch)
    trainer.save_model(tmp_path / "saved")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert_same(loaded.state_dict(), trainer.model.state_dict(), 0)


@sweep
def test_a_plain_model_from_model_init_takes_every_device(tmp_path):
    import simdevices

    results = []
    for kind, batch in ((transformers.Trainer, 16), (Trainer, 2)):
        settings = dict(max_steps=2, optim="sgd", learning_rate=0.1, dataloader_pin_memory=False, disable_tqdm=True)
        settings |= dict(per_device_train_batch_size=batch, use_cpu=kind is not Trainer)
        args = transformers.TrainingArguments(str(tmp_path), **settings)
        trainer = kind(None, args, pad_left, samples(gpt2, 32, 0), model_init=gpt2)
        with simdevices.record() as trace:
            results.append((trainer.train().training_loss, trainer.model.state_dict()))
        assert args.train_batch_size == batch and args.device.type == "cpu"
    assert_same(*results, TOLERANCE)
    assert_spread(trace, sim(8))


def in_bfloat16(name, folder, ours, **settings):
    """The first step's loss and gradient norm, and the dtypes in which a layer has run."""
    torch.set_default_dtype(torch.float32)
    trainer, dtypes = make(name, ours, folder, bf16=True, max_steps=1, **settings), set()
    trainer.model.lm_head.register_forward_hook(lambda _, __, y: dtypes.add(y.dtype))
    trainer.train()
    first = trainer.state.log_history[0]
    assert trainer.predict(trainer.eval_dataset).predictions.dtype == np.float32 and dtypes == {torch.bfloat16}
    return first["loss"], first["grad_norm"]


@sweep
def test_mixed_precision(two_ranks, tmp_path):
    wanted = in_bfloat16("tokens", tmp_path, False)
    found = in_bfloat16("tokens", tmp_path, True, wrap=WRAPPERS["one device twice"][0])
    assert found == pytest.approx(wanted, rel=2**-7)
    two_ranks(mixed_precision_on_a_rank, folder=tmp_path, wanted=wanted)


def mixed_precision_on_a_rank(folder, wanted):
    for more in ({}, dict(wrap=LARGE["sharded, local"])):
        assert in_bfloat16("tokens", folder, True, batch=BATCH // 2, **more) == pytest.approx(wanted, rel=2**-7)


def in_float16(folder, ours, **settings):
    """The last scale, and each step's loss. accelerate makes a scaler only for a GPU. This one overflows once."""
    torch.set_default_dtype(torch.float32)
    trainer = make("tokens", ours, folder, bf16=True, max_steps=3, save_strategy="no", eval_strategy="no", **settings)
    accelerator, dtypes = trainer.accelerator, set()
    accelerator.scaler = torch.amp.GradScaler("cpu", 2.0**36, backoff_factor=2.0**-30)
    trainer.model.lm_head.register_forward_hook(lambda _, __, y: dtypes.add(y.dtype))
    with mock.patch.dict(accelerator.state.__dict__, _mixed_precision="fp16"):
        trainer.train()
    assert dtypes == {torch.float16} and accelerator.scaler.get_scale() == 2**6
    return [log["loss"] for log in trainer.state.log_history[:3]]


@sweep
def test_float16_with_a_scaler(two_ranks, tmp_path):
    wanted = in_float16(tmp_path, False)
    assert in_float16(tmp_path, True, wrap=WRAPPERS["one device twice"][0]) == pytest.approx(wanted, rel=2**-10)
    two_ranks(float16_on_a_rank, folder=tmp_path, wanted=wanted)


def float16_on_a_rank(folder, wanted):
    for more in ({}, dict(wrap=LARGE["sharded, local"])):
        assert in_float16(folder, True, batch=BATCH // 2, **more) == pytest.approx(wanted, rel=2**-10)


def compare_on_a_rank(name, folder, kind=None, slow=None, batch=BATCH // 2, **settings):
    warnings.filterwarnings("ignore", module="torch.utils.data")  # It advises on the number of workers.
    wrap = (lambda model: abreast.DataParallel(model, batch=kind)) if kind else (lambda model: model)
    wanted = torch.load(folder / "wanted", weights_only=False)
    resumes = name in ("tokens", "own collator", "adapter", "stream")
    with abreast.explain() as report:
        compare(name, folder, wanted, resumes, wrap=wrap, batch=batch, **settings)
    if slow is not None:
        assert any(each.operator == "collate_fn" for each in report.fallbacks) == slow


@cases("tokens")
def test_two_ranks(name, two_ranks, tmp_path):
    torch.save(expected(name, tmp_path), tmp_path / "wanted")
    two_ranks(compare_on_a_rank, name=name, folder=tmp_path, slow={"tokens": False, "own collator": True}.get(name))


@sweep
@pytest.mark.parametrize(
    "settings",
    [
        dict(kind="whole"),
        dict(kind="local", dataloader_num_workers=1, dataloader_multiprocessing_context="fork"),
        dict(accelerator_config=dict(split_batches=True), batch=BATCH, average_tokens_across_devices=False),
    ],
    ids=["whole", "local with workers", "split_batches"],
)
def test_other_ways_to_load_on_two_ranks(settings, two_ranks, tmp_path):
    torch.save(expected("tokens", tmp_path), tmp_path / "wanted")
    two_ranks(compare_on_a_rank, name="tokens", folder=tmp_path, **settings)


def own_stages(model, **more):
    a, b = (f"sim:{torch.distributed.get_rank() + i}" for i in (0, 2))
    cuts = {"transformer.wte.weight": [a, b]} if more.pop("cut", False) else {}
    return abreast.ModelParallel(model, abreast.Plan({"": a, "transformer.h.1": b}, cuts=cuts), **more)


LARGE = {
    "sharded": lambda model: abreast.DataParallel(model, shard=True),
    "sharded, local": lambda model: abreast.DataParallel(
        model, shard=True, batch="local", pad=dict(input_ids=0, attention_mask=0, labels=-100)
    ),
    "placed": own_stages,
    "cut": lambda model: abreast.DataParallel(own_stages(model, cut=True)),
    "planned": lambda model: abreast.ModelParallel(model, microbatches=2),
}


def large_model_on_a_rank(kind, name, folder):
    """It resumes from its own checkpoint, and from the stock Trainer's."""
    wanted, settings = torch.load(folder / "wanted", weights_only=False), dict(wrap=LARGE[kind], batch=BATCH // 2)
    trainer = compare(name, folder, wanted, True, **settings)
    if "sharded" in kind:
        states = [x for state in trainer.optimizer.state.values() for x in state.values() if x.ndim == 2]
        assert states and all(x.to_local().numel() < x.numel() for x in states)
    else:
        assert len({p.device for p in trainer.model.parameters()}) > 1
    ours, theirs = (torch.load(folder / f"{each}/checkpoint-3/optimizer.pt")["state"] for each in ("ours", "stock"))
    assert_same(ours, theirs, TOLERANCE)
    if name == "tokens":
        again = make(name, True, folder / "from stock", **settings)
        assert_same(outcome(again, name, str(folder / "stock/checkpoint-3")), wanted[1], TOLERANCE)
        again.save_model(folder / "saved")
        again.accelerator.wait_for_everyone()
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder / "saved")
        assert_same(dict(loaded.state_dict()), wanted[1]["weights"], TOLERANCE)


@sweep
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("sharded", "tokens"),
        *(("sharded, local", name) for name in ("tokens", "mixed rows", "adapter", "beams", "own loss")),
        *((kind, "tokens") for kind in ("placed", "cut", "planned")),
        ("planned", "prompts"),
        ("planned", "own loss"),
    ],
)
def test_a_large_model_on_two_ranks(kind, name, two_ranks, two_ranks_with_devices, tmp_path):
    _expected.pop(name, None)  # Its checkpoints are needed too.
    torch.save(expected(name, tmp_path), tmp_path / "wanted")
    run = two_ranks if "sharded" in kind else two_ranks_with_devices
    run(large_model_on_a_rank, kind=kind, name=name, folder=tmp_path)


def refusals_on_a_rank(folder):
    for batch in ("whole", "local"):
        stock = make("tokens", False, folder, lambda model: abreast.DataParallel(model, batch=batch))  # noqa: B023
        for run in (stock.evaluate, stock.train):
            with pytest.raises(RuntimeError, match=r"once for each of the 2 ranks.*abreast\.integrations"):
                run()


@sweep
def test_what_is_refused_on_two_ranks(two_ranks, tmp_path):
    two_ranks(refusals_on_a_rank, folder=tmp_path)


def test_the_stock_trainer_refuses_what_it_would_get_wrong(tmp_path):
    wrap, pointer = WRAPPERS["one device twice"][0], r".*abreast\.integrations\.transformers"
    with pytest.raises(RuntimeError, match="without shifting" + pointer):
        make("smoothing", False, tmp_path, wrap).train()
    with pytest.raises(RuntimeError, match="cannot find the labels" + pointer):
        make("tokens", False, tmp_path, wrap).evaluate()
    with pytest.raises(RuntimeError, match="cannot save the tied weights" + pointer):
        make("tokens", False, tmp_path, wrap).train()
    stock = make("own loss", False, tmp_path, lambda _: wrap(lora(bert, "SEQ_CLS", "query")))
    stock.train_dataset = [dict(input_ids=[4, 5], token_type_ids=[0, 1], labels=1)]
    with pytest.raises(RuntimeError, match="drop the column 'token_type_ids'" + pointer):
        stock.train()


def test_torchs_data_parallel_cannot_copy_a_wrapper():
    """The stock Trainer adds it on several GPUs, and its first act is this one."""
    model = abreast.DataParallel(nn.Linear(2, 2), ["cpu"])
    with pytest.raises(RuntimeError, match=r"abreast\.integrations\.transformers"):
        model._replicate_for_data_parallel()
    assert len(list(model.parameters())) == 2


def test_what_cannot_be_combined_is_refused(tmp_path):
    args = transformers.TrainingArguments(str(tmp_path), use_cpu=True)
    with pytest.raises(TypeError, match="one for each member"):
        Trainer(abreast.DataParallel(abreast.Ensemble([nn.Linear(2, 2)]), ["cpu"]), args)
    (model := nn.Linear(2, 2)).hf_device_map = {"weight": 0, "bias": 1}
    with pytest.raises(ValueError, match=r"abreast\.ModelParallel"):
        Trainer(model, args)
    with pytest.raises(ValueError, match="mixed precision for cpu"):
        make("tokens", True, tmp_path, lambda model: abreast.DataParallel(model, sim(2)), bf16=True)
    args = transformers.TrainingArguments(str(tmp_path), use_cpu=True)
    args.train_sampling_strategy = "batch_rebalance"
    with pytest.raises(ValueError, match="batch_rebalance"):
        Trainer(nn.Linear(2, 2), args)
