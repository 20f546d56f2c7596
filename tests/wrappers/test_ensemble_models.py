"""Real models, unedited: results, gradients and buffers are the loop's, and the call stays fused."""

import pytest
import torch
import torchvision.models as tv
import transformers as hf
from torch import nn

from abreast import Ensemble, each

from helpers.architectures import StylePair, Transformer, Translator, UNet
from helpers.members import check, path_of, watched
from helpers.twins import assert_same
from helpers.users import padded_tokens, small_bert

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("ignore:enable_nested_tensor is True")]
N = 3
TOKENS = dict(vocab_size=40, pad_token_id=0, bos_token_id=1, eos_token_id=2)


def gpt2():
    sizes = dict(n_embd=16, n_layer=2, n_head=2, n_positions=32, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    return hf.GPT2LMHeadModel(hf.GPT2Config(**TOKENS, **sizes, use_cache=False))


def llama():
    sizes = dict(hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=4)
    return hf.LlamaForCausalLM(hf.LlamaConfig(**TOKENS, **sizes, num_key_value_heads=2, use_cache=False))


TEXT_MODELS = {"bert": lambda: small_bert("BertForMaskedLM"), "gpt2": gpt2, "llama": llama}


def text(shared):
    tokens, mask = (x.view(N, 4, 6) for x in padded_tokens(N * 4))
    batch = dict(input_ids=tokens, attention_mask=mask, labels=tokens.masked_fill(mask == 0, -100))
    return {key: value[0] if shared else each(value) for key, value in batch.items()}


@pytest.mark.parametrize("shared", [True, False], ids=["shared", "each"])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", TEXT_MODELS)
def test_text_models(name, attention, shared):
    members = [TEXT_MODELS[name]() for _ in range(N)]
    for member in members:
        member.set_attn_implementation(attention)
    # All but BERT compute their loss or norms in float32, whatever the model's dtype.
    check(members, **text(shared), calls=1, tolerance=1e-9 if name == "bert" else 1e-5)


@pytest.mark.parametrize("reentrant", [False, True])
def test_bert_with_gradient_checkpointing(reentrant):
    members = [TEXT_MODELS["bert"]() for _ in range(N)]
    for member in members:
        member.activation_checkpointing_enable({"use_reentrant": reentrant})
    check(members, **text(shared=False), calls=1)


def test_a_key_value_cache_lasts_from_call_to_call():
    members, tokens = [gpt2().eval() for _ in range(N)], torch.randint(3, 40, (2, 6))
    ensemble = Ensemble(members)
    first = ensemble(tokens[:, :5], use_cache=True)
    second, report, _ = watched(ensemble, tokens[:, 5:], cache=first.cache, use_cache=True)
    assert_same(second.logits, torch.stack([member(tokens).logits[:, 5:] for member in members]))
    assert path_of(report) == "rules"


def test_generate_gives_each_members_own_tokens():
    members, tokens = [gpt2().eval() for _ in range(N)], torch.randint(3, 40, (2, 4))
    for parameter in nn.ModuleList(members).parameters():
        nn.init.normal_(parameter, std=0.5)
    settings = dict(attention_mask=torch.ones_like(tokens), max_new_tokens=4, min_new_tokens=4, use_cache=True)
    generated = watched(Ensemble(members).generate, tokens, **settings)[0]
    assert_same(generated, torch.stack([member.generate(tokens, **settings) for member in members]))


def test_a_narrow_resnet():
    def make():
        block, down = tv.resnet.BasicBlock, nn.Sequential(nn.Conv2d(4, 8, 1, 2, bias=False), nn.BatchNorm2d(8))
        stem = nn.Conv2d(3, 4, 7, 2, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)
        return nn.Sequential(*stem, block(4, 4), block(4, 8, 2, down), nn.AdaptiveAvgPool2d(1), nn.Flatten())

    check([make() for _ in range(N)], each(torch.randn(N, 4, 3, 17, 17)))


@pytest.mark.sweep
def test_resnet18():
    check([tv.resnet18(num_classes=5) for _ in range(2)], each(torch.randn(2, 4, 3, 33, 33)), calls=1, tolerance=1e-8)


VISION_MODELS = {
    "efficientnet": lambda: tv.EfficientNet(
        [tv.efficientnet.MBConvConfig(2, 3, 1, 8, 8, 2)], dropout=0.0, stochastic_depth_prob=0.0, num_classes=5
    ),
    "convnext": lambda: tv.ConvNeXt(
        [tv.convnext.CNBlockConfig(8, 16, 1), tv.convnext.CNBlockConfig(16, None, 1)], num_classes=5
    ),
    "swin": lambda: tv.SwinTransformer([2, 2], 8, [2], [2], [3, 3], stochastic_depth_prob=0.0, num_classes=5),
    "vit": lambda: tv.VisionTransformer(12, 4, 1, 2, 8, 16, num_classes=5),
}


@pytest.mark.parametrize("name", VISION_MODELS)
def test_vision_models(name):
    members = [VISION_MODELS[name]() for _ in range(N)]
    for parameter in nn.ModuleList(members).parameters():  # Some heads start as zeros.
        parameter.data += 0.1 * torch.randn_like(parameter)
    check(members, torch.randn(4, 3, 12, 12), calls=1)


def test_unet():
    check([UNet() for _ in range(N)], each(torch.randn(N, 2, 3, 14, 18)), each(torch.randint(5, (N, 2, 14, 18))))


def test_lstm_sequence_to_sequence():
    lengths = [6, 3, 4]
    source = torch.randint(1, 20, (N, 6, 3)) * (torch.arange(6)[:, None] < torch.tensor(lengths))
    check([Translator() for _ in range(N)], each(source), lengths, padded_tokens(3, 5, 20)[0].t())


@pytest.mark.parametrize("batch_first", [False, True])
def test_nn_transformer(batch_first):
    tokens = [padded_tokens(3, length, 20)[0] for length in (6, 5)]
    check([Transformer(batch_first) for _ in range(N)], *(x if batch_first else x.t().contiguous() for x in tokens))


def test_stylegan_pair_with_both_penalties():
    check([StylePair() for _ in range(N)], torch.randn(2, 6), torch.randn(2, 1, 8, 8), torch.randn(2, 3, 8, 8))
