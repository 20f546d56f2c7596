"""Real models, unedited, as compiled training steps."""

from functools import partial

import peft
import pytest
import torch
import torch.nn.functional as F
import torchvision.models as tv
import transformers as hf
from wrappers.test_data_parallel_models import VISION_MODELS, gpt2, llama, t5, whisper

from abreast import DataParallel, Ensemble
from abreast._state.tree import leaves

from helpers.architectures import StylePair, Transformer, Translator, UNet
from helpers.steps import Twins, slow_path_warnings
from helpers.users import padded_tokens, small_bert

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("ignore:enable_nested_tensor is True")]
ROWS = 4


def text():
    tokens, mask = padded_tokens(ROWS)
    return dict(input_ids=tokens, attention_mask=mask, labels=tokens.masked_fill(mask == 0, -100))


def images():
    return dict(x=torch.randn(ROWS, 3, 12, 12))


def sentences():
    return dict(source=padded_tokens(ROWS, 6, 20)[0], target=padded_tokens(ROWS, 5, 20)[0])


def lora():
    settings = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    return peft.get_peft_model(gpt2(), settings)


def vit():
    sizes = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8)
    return hf.ViTForImageClassification(hf.ViTConfig(**sizes, image_size=12, patch_size=4, num_labels=5))


def resnet():
    block, down = tv.resnet.BasicBlock, torch.nn.Conv2d(4, 8, 1, 2)
    return torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.MaxPool2d(3, 2, 1), block(4, 8, 2, down))


#: Each model, and a batch for it.
MODELS = {
    "bert": (partial(small_bert, "BertForMaskedLM"), text),
    "gpt2": (gpt2, text),
    "llama": (llama, text),
    "t5": (t5, text),
    "lora": (lora, text),
    "whisper": (whisper, lambda: dict(input_features=torch.randn(ROWS, 6, 20), labels=text()["input_ids"])),
    "vit": (vit, lambda: dict(pixel_values=images()["x"], labels=torch.randint(5, (ROWS,)))),
    "narrow resnet": (resnet, lambda: dict(input=images()["x"])),
    **{name: (make, images) for name, make in VISION_MODELS.items()},
    "torchvision's vit": (lambda: tv.VisionTransformer(12, 4, 1, 2, 8, 16, num_classes=5), images),
    "unet": (UNet, lambda: dict(images=images()["x"], labels=torch.randint(5, (ROWS, 12, 12)))),
    "transformer": (partial(Transformer, True), sentences),
    "translator": (Translator, lambda: {key: x.t() for key, x in sentences().items()} | dict(lengths=[6, 3, 4, 5])),
    "stylegan": (
        StylePair,
        lambda: dict(z=torch.randn(ROWS, 6), noise=torch.randn(ROWS, 1, 8, 8), real=torch.randn(ROWS, 3, 8, 8)),
    ),
}
WRAPPERS = {
    "plain": lambda make: make(),
    "Ensemble": lambda make: Ensemble([make(), make()]),
    "DataParallel": lambda make: DataParallel(make(), ["cpu", "cpu"], dim=int(make is Translator)),
}
#: Why these are not replayed. Packing reads the lengths from a tensor.
OBSTACLES = {"translator": "value reaches Python"}
QUICK = [("bert", "plain"), ("vit", "Ensemble"), ("narrow resnet", "DataParallel")]


def make_step(run):
    def step(**batch):
        run.optimizer.zero_grad()
        result = run.model(**batch)
        loss = result.loss.sum() if hasattr(result, "loss") else sum(F.softplus(x).mean() for x in leaves(result))
        loss.backward()
        run.optimizer.step()
        return loss

    return step


def train(name, wrapper, **options):
    make, batch = MODELS[name]
    twins = Twins(make_step, WRAPPERS[wrapper](make), partial(torch.optim.SGD, lr=0.01), **options)
    with slow_path_warnings() as caught:
        replayed = [twins.step(**batch()) for _ in range(7)]
    messages = [f"{each.filename}:{each.lineno} {each.message}" for each in caught if "compile" in str(each.message)]
    if name in OBSTACLES:
        assert len(messages) == 1 and OBSTACLES[name] in messages[0]
    else:
        assert not messages and all(replayed[-2:]), (replayed, messages)


@pytest.mark.parametrize(
    ("name", "wrapper"),
    [
        pytest.param(name, wrapper, marks=() if (name, wrapper) in QUICK else pytest.mark.sweep)
        for name in MODELS
        for wrapper in WRAPPERS
    ],
)
def test_a_training_step(name, wrapper):
    train(name, wrapper)


@pytest.mark.sweep
@pytest.mark.parametrize(("name", "wrapper"), [*QUICK, ("gpt2", "Ensemble"), ("unet", "plain")])
def test_a_training_step_by_inductor(name, wrapper):
    # GPT-2 computes its loss in float32, whatever the model's dtype.
    train(name, wrapper, backend="inductor", tolerance=1e-5 if name == "gpt2" else 1e-9)
