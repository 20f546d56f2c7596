"""Real models, unedited: planned over four simulated devices, a training step equals one device's."""

import copy

import pytest
import torch
import torchvision.models as tv
import transformers as hf

import abreast

from helpers.architectures import StylePair, Transformer, Translator
from helpers.twins import assert_same, assert_same_state, probe, sim
from helpers.users import padded_tokens, small_bert

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("ignore:enable_nested_tensor is True")]
TEXT = dict(vocab_size=40, pad_token_id=0, bos_token_id=1, eos_token_id=2, use_cache=False)
DECODER = dict(TEXT, hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=4)
T5 = dict(TEXT, d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2, dropout_rate=0, decoder_start_token_id=0)


def text(model, **more):
    tokens, mask = padded_tokens(5)
    return model, (tokens, mask), more and dict.fromkeys(more, tokens)


def translation():
    lengths = [6, 3, 4, 5, 5]
    source = torch.randint(1, 20, (6, 5)) * (torch.arange(6)[:, None] < torch.tensor(lengths))
    return Translator(), (source, lengths, padded_tokens(5, 5, 20)[0].t()), {}


def images(model):
    return model, (torch.randn(5, 3, 20, 20),), {}


# Rows do not interact in these. The others run as micro-batches in the sweep.
SEPARABLE = {
    "bert": lambda: text(small_bert("BertForMaskedLM")),
    "llama": lambda: text(hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER, num_key_value_heads=2))),
    "t5": lambda: text(hf.T5ForConditionalGeneration(hf.T5Config(**T5)), decoder_input_ids=True),
    "swin": lambda: images(tv.SwinTransformer([2, 2], 8, [2, 2], [2, 2], [3, 3], stochastic_depth_prob=0.0)),
}
MODELS = {
    **SEPARABLE,
    "mixture of experts": lambda: text(
        hf.MixtralForCausalLM(hf.MixtralConfig(**DECODER, num_key_value_heads=2, experts_implementation="eager")),
        labels=True,
    ),
    "densenet": lambda: images(tv.DenseNet(16, (2, 2), 8, memory_efficient=True, num_classes=5)),
    "lstm with attention": translation,
    "nn.Transformer": lambda: (Transformer(True), [padded_tokens(5, length, 20)[0] for length in (6, 5)], {}),
    "stylegan": lambda: (StylePair(), (torch.randn(5, 6), torch.randn(5, 1, 8, 8), torch.randn(5, 3, 8, 8)), {}),
}


@pytest.mark.parametrize(
    ("name", "way"),
    [*((name, way) for name in MODELS for way in ("planned", "recomputed")), *((name, "piped") for name in SEPARABLE)],
)
def test_a_step_equals_one_devices(name, way):
    plain, args, kwargs = MODELS[name]()
    twin, plan = copy.deepcopy(plain), abreast.plan(plain, args, kwargs, devices=sim(4))
    assert len(plan.devices) > 2
    if way == "recomputed":
        plan = abreast.Plan(plan.placement, recompute=[child for child, _ in plain.named_children()])
    model = abreast.ModelParallel(plain, plan, microbatches=2 if way == "piped" else 1)
    results = [each(*copy.deepcopy(args), **kwargs) for each in (model, twin)]
    for result in results:
        probe(result).backward()
    # Some take their loss or norms in float32, whatever the model's dtype.
    assert_same(*results, 1e-5)
    assert_same_state(model, twin, 1e-5)
