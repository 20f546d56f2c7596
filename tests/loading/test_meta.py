"""Models that are built on `meta`, wrapped, and then loaded."""

import copy
import weakref

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import abreast

import simdevices
from helpers.twins import assert_same, assert_same_state, sim
from helpers.users import small_llama

TOKENS = torch.arange(28).view(4, 7)
WRAPPERS = {
    "whole": lambda empty: abreast.DataParallel(empty, sim(3)),
    "sharded": lambda empty: abreast.DataParallel(empty, sim(3), shard=True),
    "placed": lambda empty: abreast.ModelParallel(empty, {"": 0, "model.layers.1": 1, "model.norm": 2}),
    "replicas": lambda empty: abreast.ModelParallel(
        empty, {"": 0, "model.layers.1": 1, "model.norm": 2}, devices=sim(6), replicas=2
    ),
    "planned": lambda empty: abreast.ModelParallel(empty, abreast.plan(empty, (TOKENS,), devices=sim(3))),
}
SIMPLE = pytest.mark.parametrize(
    "wrap",
    [
        lambda empty: abreast.DataParallel(empty, ["cpu"]),
        lambda empty: abreast.DataParallel(empty, sim(2), shard=True),
        lambda empty: abreast.ModelParallel(empty, devices=sim(2)),
        lambda empty: abreast.ModelParallel(empty, {"": 1}),
    ],
    ids=["one", "sharded", "unplanned", "placed"],
)


def on_meta(build, *args, **kwargs):
    with torch.device("meta"):
        return build(*args, **kwargs)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    twin, folder = small_llama(tie_word_embeddings=True).double(), tmp_path_factory.mktemp("llama")
    twin.save_pretrained(folder, max_shard_size="10KB")
    return twin, folder


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("name", WRAPPERS)
def test_a_tied_model_with_rotary_buffers_loads_a_file_at_a_time(name, assign, saved):
    twin, files = copy.deepcopy(saved[0]), sorted(saved[1].glob("*.safetensors"))
    model = WRAPPERS[name](on_meta(small_llama, tie_word_embeddings=True).double())
    optimizers, loaded = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, twin)], 0
    assert len(files) > 2
    for file in files:
        with pytest.raises(RuntimeError, match="still on 'meta'"):
            model(TOKENS)
        state = load_file(file)
        on_host = [weakref.ref(x.untyped_storage()) for x in state.values()]
        with simdevices.record() as trace:
            model.load_state_dict(state, strict=False, assign=assign)
        assert {source for source, _ in trace.copies} == {"cpu"}
        loaded += sum(trace.copied_bytes.values())
        del state
        assert not any(storage() for storage in on_host)
    assert loaded <= sum(x.nbytes for x in (*twin.parameters(), *twin.buffers()))
    assert len({p.device for p in model.parameters()}) == (1 if name == "whole" else 3)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    for each, optimizer in zip((model, twin), optimizers, strict=True):
        each(TOKENS).logits.square().mean().backward()
        optimizer.step()
    assert_same_state(model, twin, 1e-6)  # Llama's norms work in float32.
    assert_same(dict(model.named_buffers()), dict(twin.named_buffers()), 0)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["sharded", "placed"])
def test_the_loader_of_transformers_after_to_empty(name, saved):
    from transformers.trainer_utils import load_sharded_checkpoint

    twin, folder = saved
    model = WRAPPERS[name](on_meta(small_llama, tie_word_embeddings=True).double()).to_empty(device="sim")
    assert model(TOKENS).logits.isnan().all()
    load_sharded_checkpoint(model, folder, strict=False)
    assert_same(model(TOKENS).logits, twin(TOKENS).logits, 1e-6)


@pytest.mark.parametrize("initialize", [lambda x: None, lambda x: x[1:].zero_(), torch.Tensor.normal_, lambda x: 1 / 0])
def test_a_buffer_that_the_model_cannot_compute_again_must_be_assigned(initialize, monkeypatch):
    twin, empty = small_llama(), on_meta(small_llama)
    monkeypatch.setattr(
        type(empty.model), "_init_weights", lambda _, part: hasattr(part, "inv_freq") and initialize(part.inv_freq)
    )
    model = abreast.DataParallel(empty, sim(2))
    model.load_state_dict(twin.state_dict())
    with pytest.raises(RuntimeError, match=r"model.rotary_emb.inv_freq.*must be assigned"):
        model(TOKENS)
    for name, buffer in twin.model.rotary_emb.named_buffers():
        setattr(model.model.rotary_emb, name, buffer)
    assert_same(model(TOKENS).logits, twin(TOKENS).logits, 1e-5)


@pytest.mark.sweep
def test_a_checkpoint_with_other_names_raises_until_it_is_saved_again(tmp_path):
    import transformers
    from transformers.trainer_utils import load_sharded_checkpoint

    sizes = dict(vocab_size=40, hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=24)
    twin = transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(**sizes))
    twin.save_pretrained(tmp_path / "old", max_shard_size="10KB")
    model = abreast.DataParallel(on_meta(type(twin), twin.config), sim(2), shard=True)
    load_sharded_checkpoint(model, tmp_path / "old", strict=False)
    with pytest.raises(RuntimeError, match=r"lm_head\.weight"):
        model(TOKENS)
    again = type(twin).from_pretrained(tmp_path / "old")
    again.save_pretrained(tmp_path / "new", max_shard_size="10KB", save_original_format=False)
    load_sharded_checkpoint(model, tmp_path / "new")
    assert_same(model(TOKENS).logits, twin(TOKENS).logits, 1e-5)


class Sampler(nn.Linear):
    def sample(self, rows):
        return self(torch.ones(rows, 4))

    def count(self):
        return self.weight.t().numel()


@SIMPLE
def test_a_tensor_without_values_is_never_used(wrap):
    twin, model = Sampler(4, 4), wrap(on_meta(Sampler, 4, 4))
    with pytest.raises(RuntimeError, match="size mismatch for weight"):
        model.load_state_dict({"weight": torch.ones(2, 2), "bias": twin.bias})
    for attempt in (lambda: model(torch.ones(2, 4)), lambda: model.sample(2)):
        with pytest.raises(RuntimeError, match=r"\['weight'\], are still on 'meta'"):
            attempt()
    assert model.count() == 16
    model.load_state_dict(twin.state_dict())
    assert_same(model(torch.ones(2, 4)), twin.sample(2), 1e-6)
    model.extra = nn.Linear(4, 4, device="meta")
    with pytest.raises(RuntimeError, match=r"extra\.weight"):
        model(torch.ones(2, 4))


@SIMPLE
def test_loading_keeps_dtypes_hooks_and_what_a_module_does_to_its_entries(wrap):
    def swap(module, state, prefix, *_):
        state[f"{prefix}0.weight"], state[f"{prefix}1.weight"] = state[f"{prefix}1.weight"], state[f"{prefix}0.weight"]

    def build():
        net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).double()
        net.register_load_state_dict_pre_hook(swap)
        net[0].weight.register_hook(torch.tanh)
        net[1].weight.register_post_accumulate_grad_hook(lambda p: p.grad.neg_().sum().item() and None)
        return net

    model, twin, x = wrap(on_meta(build)), build(), torch.randn(5, 4).double()
    state = {f"outer.{name}": x.float() for name, x in build().state_dict().items()}
    for each in (model, twin):
        nn.ModuleDict({"outer": each}).load_state_dict(state)
        each(x).square().sum().backward()
    assert_same_state(model, twin)
    assert {value.data_ptr() for value in state.values()}.isdisjoint(p.data_ptr() for p in model.parameters())


def test_assigned_weights_are_sharded():
    twin = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))
    model = abreast.DataParallel(copy.deepcopy(twin), sim(4), shard=True)
    before = [p.device for p in model.parameters()]
    model.load_state_dict(copy.deepcopy(twin.state_dict()), assign=True)
    assert [p.device for p in model.parameters()] == before
    model = abreast.DataParallel(copy.deepcopy(twin).to("meta"), sim(4), shard=True)
    model.module.load_state_dict(copy.deepcopy(twin.state_dict()), assign=True)
    assert_same(model(torch.ones(4, 4)), twin(torch.ones(4, 4)), 1e-6)
    assert [p.device for p in model.parameters()] == before
