"""Under torchrun with `shard=True`: scalars, loading from `meta`, saving, and code around the model."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn

import abreast

from helpers import around
from helpers.ranks import own, uneven
from helpers.twins import assert_same
from helpers.users import small_llama

pytestmark = pytest.mark.ranks(2)


def whole(tensors):
    return {name: around.whole(x) for name, x in tensors.items()}


class Gated(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.gate = nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        return x + self.gate.tanh() * super().forward(x)


class Scalars(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Gated(), Gated(), Gated())
        self.blocks[2].gate = self.blocks[1].gate
        self.scale, self.unused = nn.Parameter(torch.tensor(2.0)), nn.Parameter(torch.tensor(1.0))

    def forward(self, x):
        y = self.blocks(x) * self.scale + (self.blocks[0].weight * self.scale).sin().sum(0)
        return y, (y.square().mean() + self.scale.exp()) / self.scale, self.scale


@pytest.mark.parametrize(("batch", "foreach"), [("whole", False), ("local", True)])
def test_scalar_parameters_train_as_in_one_process(batch, foreach):
    twin = Scalars()
    with torch.device("meta"):
        empty = Scalars()
    model = abreast.DataParallel(empty if foreach else Scalars(), shard=True, batch=batch, gather=False)
    model.load_state_dict(twin.state_dict())
    optimizers = [torch.optim.Adam(each.parameters(), 0.1, foreach=foreach) for each in (model, twin)]
    for _ in range(2):
        x, norms = torch.randn(7, 3), {}
        for each, optimizer in zip((model, twin), optimizers, strict=True):
            optimizer.zero_grad()
            for syncs in (False, True):
                with model.no_sync() if not syncs else torch.enable_grad():
                    y, loss, scale = each(own(x, uneven()) if each is model and batch == "local" else x)
                    (y.sin().sum() + loss * scale).backward()
            norms[each] = nn.utils.clip_grad_norm_(each.parameters(), 1.0, foreach=foreach)
        assert_same(*whole(norms).values())
        assert_same(*(whole({name: p.grad for name, p in each.named_parameters()}) for each in (model, twin)))
        for optimizer in optimizers:
            optimizer.step()
    assert_same(whole(model.state_dict()), dict(twin.state_dict()))


@pytest.mark.parametrize("shard", [False, True])
def test_a_meta_model_loads_trains_and_saves(shard, tmp_path):
    twin, tokens = small_llama(tie_word_embeddings=True, vocab_size=41), torch.arange(28).view(4, 7)
    twin.save_pretrained(tmp_path / "before", max_shard_size="10KB")
    dist.barrier()
    with torch.device("meta"):
        empty = small_llama(tie_word_embeddings=True, vocab_size=41)
    model = abreast.DataParallel(empty, shard=shard)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, twin)]
    for file in sorted(tmp_path.glob("before/*.safetensors")):
        with pytest.raises(RuntimeError, match="still on 'meta'"):
            model(tokens)
        model.load_state_dict(load_file(file), strict=False)
    for step in range(2):
        for each, optimizer in zip((model, twin), optimizers, strict=True):
            each(tokens).logits.square().mean().backward()
            optimizer.step()
        model.save_pretrained(tmp_path / f"{step}")
        if not shard:
            dist.barrier()
        again = type(twin).from_pretrained(tmp_path / f"{step}")
        assert again.config.architectures == ["LlamaForCausalLM"]
        assert "lm_head.weight" not in load_file(tmp_path / f"{step}/model.safetensors")
        assert_same(again.state_dict(), twin.state_dict(), 1e-6)  # Llama's norms work in float32.


@pytest.mark.filterwarnings("ignore")
def test_a_meta_model_takes_a_distributed_checkpoint(tmp_path):
    twin, x = Scalars(), torch.randn(7, 3)
    dcp.save(abreast.DataParallel(copy.deepcopy(twin), shard=True).state_dict(), checkpoint_id=tmp_path)
    with torch.device("meta"):
        empty = Scalars()
    model = abreast.DataParallel(empty, shard=True).to_empty(device="cpu")
    dcp.load(model.state_dict(), checkpoint_id=tmp_path)
    assert_same(model(x), twin(x))


def test_a_failure_to_save_raises_on_every_rank(tmp_path):
    model = abreast.DataParallel(small_llama(), shard=True)
    with pytest.raises((ValueError, RuntimeError), match="not supported"):
        model.save_pretrained(tmp_path, max_shard_size="many")


def test_a_parameter_from_before_the_wrapper_warns_when_it_is_read():
    module = nn.Linear(2, 2)
    old, before = module.weight, copy.deepcopy(module.weight)
    abreast.DataParallel(module, shard=True)
    assert old.shape == (2, 2)
    with pytest.warns(UserWarning, match="from before the model was wrapped"):
        assert_same(old.detach(), before)
