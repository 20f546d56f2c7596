"""Real models, unedited: a training step on four simulated devices equals one device's, with no slow path."""

import copy

import pytest
import torch
import torchvision.models as tv
import transformers as hf

import abreast

import simdevices
from helpers.architectures import StylePair, Transformer, Translator, UNet
from helpers.parallel import check
from helpers.twins import assert_same, assert_spread, sim
from helpers.users import padded_tokens, small_bert

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("ignore:enable_nested_tensor is True")]
BATCHES = pytest.mark.parametrize(("batch", "spread"), [(8, 1.1), (7, 1.2)])
TOKENS = dict(vocab_size=40, pad_token_id=0, bos_token_id=1, eos_token_id=2)


def gpt2():
    sizes = dict(n_embd=16, n_layer=2, n_head=2, n_positions=32, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    return hf.GPT2LMHeadModel(hf.GPT2Config(**TOKENS, **sizes))


def llama():
    sizes = dict(
        hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2
    )
    return hf.LlamaForCausalLM(hf.LlamaConfig(**TOKENS, **sizes))


def t5():
    sizes = dict(d_model=16, d_kv=8, d_ff=24, num_layers=2, num_heads=2, dropout_rate=0, decoder_start_token_id=0)
    return hf.T5ForConditionalGeneration(hf.T5Config(**TOKENS, **sizes))


def whisper():
    sizes = {
        f"{side}_{key}": size
        for side in ("encoder", "decoder")
        for key, size in [("layers", 2), ("attention_heads", 2), ("ffn_dim", 24)]
    }
    config = hf.WhisperConfig(
        **TOKENS,
        **sizes,
        d_model=16,
        num_mel_bins=6,
        max_source_positions=10,
        max_target_positions=32,
        decoder_start_token_id=1,
        begin_suppress_tokens=None,
    )
    return hf.WhisperForConditionalGeneration(config)


TEXT_MODELS = {"bert": lambda: small_bert("BertForMaskedLM"), "gpt2": gpt2, "llama": llama, "t5": t5}


@BATCHES
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", TEXT_MODELS)
def test_text_models(name, attention, batch, spread):
    model, (tokens, mask) = TEXT_MODELS[name](), padded_tokens(batch)
    model.set_attn_implementation(attention)
    labels = tokens.masked_fill((mask == 0) | (torch.rand(mask.shape) < 0.4), -100)
    # All but BERT compute their loss or norms in float32, whatever the model's dtype.
    tolerance = 1e-9 if name == "bert" else 1e-5
    check(model, tokens, attention_mask=mask, labels=labels, spread=spread, tolerance=tolerance)


@pytest.mark.parametrize("reentrant", [False, True])
def test_bert_with_gradient_checkpointing_and_sharding(reentrant):
    model, (tokens, mask) = small_bert("BertForMaskedLM"), padded_tokens(8)
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    check(model, tokens, attention_mask=mask, labels=tokens, options={"shard": True})


@BATCHES
def test_vit(batch, spread):
    sizes = dict(
        hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=24, image_size=16, patch_size=4
    )
    model = hf.ViTForImageClassification(hf.ViTConfig(**sizes, num_labels=5))
    check(model, torch.randn(batch, 3, 16, 16), labels=torch.randint(5, (batch,)), spread=spread)


@BATCHES
def test_whisper(batch, spread):
    check(whisper(), torch.randn(batch, 6, 20), labels=padded_tokens(batch)[0], spread=spread)


def efficientnet():
    blocks = [tv.efficientnet.MBConvConfig(1, 3, 1, 8, 8, 1), tv.efficientnet.MBConvConfig(2, 5, 2, 8, 16, 2)]
    return tv.EfficientNet(blocks, dropout=0.0, stochastic_depth_prob=0.0, num_classes=5)


VISION_MODELS = {
    "resnet": lambda: tv.ResNet(tv.resnet.BasicBlock, [1, 1, 1, 1], num_classes=5),
    "efficientnet": efficientnet,
    "convnext": lambda: tv.ConvNeXt(
        [tv.convnext.CNBlockConfig(8, 16, 1), tv.convnext.CNBlockConfig(16, None, 2)], num_classes=5
    ),
    "swin": lambda: tv.SwinTransformer([2, 2], 8, [2, 2], [2, 2], [3, 3], stochastic_depth_prob=0.0, num_classes=5),
}


@BATCHES
@pytest.mark.parametrize("name", VISION_MODELS)
def test_vision_models(name, batch, spread):
    check(VISION_MODELS[name](), torch.randn(batch, 3, 20, 20), spread=spread)


def test_stochastic_depth_is_spread():
    model = tv.ConvNeXt([tv.convnext.CNBlockConfig(8, None, 3)], stochastic_depth_prob=0.5, num_classes=5)
    with simdevices.record() as trace, abreast.explain() as report:
        abreast.DataParallel(model, sim(4))(torch.randn(8, 3, 16, 16)).sum().backward()
    assert_spread(trace, sim(4))
    assert not report.fallbacks


@BATCHES
def test_unet(batch, spread):
    check(UNet(), torch.randn(batch, 3, 14, 18), torch.randint(5, (batch, 14, 18)), spread=spread)


@BATCHES
def test_lstm_sequence_to_sequence(batch, spread):
    lengths = [6, 3, 4, 5, 5, 4, 3, 6][:batch]
    source = torch.randint(1, 20, (6, batch)) * (torch.arange(6)[:, None] < torch.tensor(lengths))
    target = padded_tokens(batch, 5, 20)[0].t()
    # The model collects its outputs in a plain tensor, which only the first device has.
    check(Translator(), source, lengths, target, options={"dim": 1}, spread=spread, slow=["__setitem__"])


@BATCHES
@pytest.mark.parametrize("batch_first", [False, True])
def test_nn_transformer(batch_first, batch, spread):
    tokens = [padded_tokens(batch, length, 20)[0] for length in (6, 5)]
    tokens = tokens if batch_first else [each.t().contiguous() for each in tokens]
    check(Transformer(batch_first), *tokens, options={"dim": int(not batch_first)}, spread=spread)


@BATCHES
def test_stylegan_pair_with_both_penalties(batch, spread):
    check(StylePair(), torch.randn(batch, 6), torch.randn(batch, 1, 8, 8), torch.randn(batch, 3, 8, 8), spread=spread)


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("build", [gpt2, llama, t5, whisper])
def test_generate_returns_the_same_tokens_and_sends_the_weights_once(build, beams):
    twin = build().eval()
    for parameter in twin.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    tokens, mask = (each.flip(1) for each in padded_tokens(8))
    inputs = (
        dict(input_features=torch.randn(8, 6, 20)) if build is whisper else dict(input_ids=tokens, attention_mask=mask)
    )
    settings = dict(max_new_tokens=6, num_beams=beams, do_sample=False)
    model = abreast.DataParallel(copy.deepcopy(twin), sim(4))
    with simdevices.record() as trace, abreast.explain() as report:
        generated = model.generate(**inputs, **settings)
    assert_same(generated, twin.generate(**inputs, **settings))
    assert_spread(trace, sim(4))
    weights = sum(p.nbytes for p in model.parameters())
    assert weights <= trace.copied_bytes["sim:0", "sim:1"] < 2 * weights, report
